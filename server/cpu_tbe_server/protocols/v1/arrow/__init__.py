"""Reading an Arrow IPC stream from a caller that is not trusted.

Arrow's own reader checks that a stream is sound, but not that it is small: its schema, its compressed buffers and its
columns of nulls can each grow without bound before anything is returned. It also takes longer over a request than a
small model does. So the few types that a model reads are read here. The numbers of fields and types are those of
Arrow's Schema.fbs and Message.fbs.
"""
