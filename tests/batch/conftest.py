from tests.batch.scoring import command, ctr, imported, score, score_text, small_chunks  # noqa: F401
