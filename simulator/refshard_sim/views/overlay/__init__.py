"""A view made by the kernel: a second root, built of overlay mounts in a namespace that a run's ranks share.

mounts        the mount table, and mounting
parts         one overlay's share of the layer, and the changes in it
namespace     making or joining the namespace; the root, for a process that may mount
rootless      the root in a user namespace, which allows less
"""
