"""Runs scripts in forks of one process that has imported PyTorch, which saves each some seconds.

    fork_server.py SOCKET                       starts the server
    fork_server.py SOCKET SCRIPT [ARGUMENT...]  stands in for `python SCRIPT [ARGUMENT...]`

The script gets the stand-in's environment, folder and standard streams, and the stand-in exits with
the script's status. If the stand-in dies the script is killed, so it cannot catch a signal.
"""

import gc
import json
import os
import select
import signal
import socket
import sys
import types

STREAMS = [0, 1, 2]


def stand_in(address, arguments):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        request = json.dumps([arguments, os.getcwd(), dict(os.environ)])
        socket.send_fds(server, [request.encode()], STREAMS)
        status = int(server.recv(16))
    sys.exit(status if status >= 0 else 128 - status)


def await_request(address):
    """Returns a stand-in's connection, in a new process for each. The server never returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        print("listening", flush=True)
        while True:
            connection, _ = listener.accept()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()


def watch(script, connection):
    """Sends the script's status to its stand-in, or kills the script if the stand-in dies first."""
    try:
        if connection in select.select([connection, os.pidfd_open(script)], [], [])[0]:
            os.kill(script, signal.SIGKILL)
        connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(script, 0)[1]))
    finally:
        os._exit(0)


def run(arguments, folder, environment):
    """Runs the script as `python` would, so that exit handlers see its globals and its error."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = arguments
    path = os.path.abspath(arguments[0])
    sys.path[:1] = [os.path.dirname(path), *environment["PYTHONPATH"].split(os.pathsep)]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = path
    with open(path) as file:
        code = compile(file.read(), path, "exec")
    exec(code, vars(main))


def serve(address):
    # Triton compiles for GPUs only, and at each exit it would report the frozen objects as leaks.
    sys.modules["triton"] = None
    # Collections would take longer than the imports, and would make each fork copy every page.
    gc.disable()
    import numpy
    import torch
    import torch._dynamo  # The first optimizer imports it.

    gc.freeze()
    gc.enable()

    with await_request(address) as connection:
        request, streams, _, _ = socket.recv_fds(connection, 1 << 20, len(STREAMS))
        if script := os.fork():
            watch(script, connection)
    for stream, target in zip(streams, STREAMS, strict=True):
        os.dup2(stream, target)
        os.close(stream)
    # New processes would not start with the same random numbers.
    numpy.random.seed()
    torch.default_generator.seed()
    run(*json.loads(request))


if __name__ == "__main__":
    if len(sys.argv) == 2:
        serve(sys.argv[1])
    else:
        stand_in(sys.argv[1], sys.argv[2:])
