from refshard_sim.capture.training.journal import Journal


def record_masks(journal: Journal) -> None:
    pass
