"""Raw columns -> cells -> ids, offsets and dense values. No step runs Python for each value."""
