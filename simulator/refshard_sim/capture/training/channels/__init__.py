"""What a rank records beside its steps, one channel to a module. `refshard.training.checks` judges each."""
