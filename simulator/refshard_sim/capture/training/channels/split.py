from refshard_sim.capture.training.journal import Journal


def record_split(journal: Journal) -> None:
    pass
