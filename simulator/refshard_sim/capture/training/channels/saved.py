from refshard_sim.capture.training.journal import Journal


def record_saved(journal: Journal) -> None:
    pass
