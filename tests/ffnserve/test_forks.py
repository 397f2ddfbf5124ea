import os
import subprocess
import sys

# The loader stops inside the compiler's lock until the fork has begun, which a hook of our own tells it.
SCRIPT = """
import os, signal, sys, threading, numpy, ffnserve
from ffnserve import LocalClient
from ffnserve_server.engine.kernels.codegen.compiler import Compiler
inside, forking, link = threading.Event(), threading.Event(), Compiler._link
def pausing(*arguments):
    inside.set()
    forking.wait()
    return link(*arguments)
Compiler._link = pausing
os.register_at_fork(before=forking.set)
loader = threading.Thread(target=lambda: LocalClient(sys.argv[1], device="cpu").close())
loader.start()
inside.wait()
if not (child := os.fork()):
    signal.alarm(30)
    LocalClient(sys.argv[1], device="cpu").transform("block", numpy.ones((1, 8)))
    os._exit(0)
loader.join()
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_child_that_is_forked_while_another_thread_loads_can_load_too(repository):
    done = subprocess.run([sys.executable, "-c", SCRIPT, repository / "block"], capture_output=True, timeout=120)
    assert done.returncode == os.EX_OK, done.stderr
