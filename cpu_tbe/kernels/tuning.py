import os, numpy as np
from cpu_tbe.kernels.driver import *
from cpu_tbe.kernels.threads import workers_for
class Tuner:
    def __init__(s, plan, threads):
        s.threads=threads
        plan[:,AHEAD]=np.clip(8192//plan[:,ROW_BYTES],2,MAX_AHEAD); plan[:,EXPECT_ONE_ID]=1
    def workers(s,ids,out): return 1 if s.threads==1 else workers_for(ids*5+out/20,s.threads)
    def due(s): return False
