"""The Open Inference Protocol over gRPC, with Triton's extensions. It needs the extra `grpc`."""

import os

# gRPC reads these as it is imported. Its C++ would write to standard error past our logs, and wait there if that is
# full; and it would stop its threads whenever this process starts another.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
