"""One file per learner: settings in, a model of the risk out."""
