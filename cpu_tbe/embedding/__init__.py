"""Tables, features and the TBE that looks them up, with the one form of a change and the stores that take it."""
