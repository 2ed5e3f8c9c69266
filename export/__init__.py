"""Turn a training checkpoint into a model folder. The interface is the command line, in `cli`."""
