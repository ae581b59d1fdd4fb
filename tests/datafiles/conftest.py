from tests.batch.scoring import bags, command, ctr, model_of, score, score_text, small_chunks  # noqa: F401
