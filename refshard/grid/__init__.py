"""`refshard check` without its launching: a grid of settings, which combinations to run, and what they showed."""
