"""`deepspeed_zero.py` for releases of 2024, which import names that torch and numpy have since dropped."""

import logging
import runpy

import numpy as np
from torch.distributed.elastic.agent.server import api

vars(api).update(log=logging.getLogger(api.__name__), _get_socket_with_port=None)
vars(np).update(BUFSIZE=8192)
runpy.run_module("deepspeed_zero", run_name="__main__")
