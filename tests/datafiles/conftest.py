from tests.batch.scoring import bags, ctr, model_of, score, score_text, small_chunks  # noqa: F401
