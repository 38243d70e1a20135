from refshard_sim.capture.training.journal import Journal


def record_logged(journal: Journal) -> None:
    pass
