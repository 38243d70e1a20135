"""A view that needs no privilege: the kernel hands each file call to a supervisor, which answers it from a layer.

seccomp       the filter, and one paused call
table         which calls there are, and what their arguments mean
layer         the files with a run's changes on top
calls         the answer to each call
directories   what stands in for a working folder or an open folder that exists only in the view
supervisor    the process that answers
"""
