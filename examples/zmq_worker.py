"""Your own ZMQ worker: you start the process and own the sockets, and safeproc does the rest.

`bootstrap` gives each worker its threads, device and random stream. `send_object` and `recv_object`
move tensors with no pickle, so a bad message is an error and never runs.
"""

import subprocess
import sys
import tempfile

import torch
import zmq

import safeproc
from safeproc.zmq import recv_object, send_object

WORKERS = 2


def serve(rank, address):
    worker = safeproc.bootstrap(rank, WORKERS, seed=0)
    with zmq.Context() as context, context.socket(zmq.REP) as socket:
        socket.rcvtimeo = 120_000  # so that a worker whose client has died ends too
        socket.bind(address)
        while True:
            try:
                request = recv_object(socket)
            except ValueError as error:
                send_object(socket, {"error": str(error)})
                continue
            if request is None:
                return send_object(socket, "bye")
            weights = request["logits"].to(worker.device).float().softmax(-1)
            send_object(socket, {"tokens": torch.multinomial(weights, 4)})


def ask(context, rank, address):
    with context.socket(zmq.REQ) as socket:
        socket.rcvtimeo, socket.linger = 120_000, 0
        socket.connect(address)
        send_object(socket, {"logits": torch.zeros(1000, dtype=torch.bfloat16)})
        print(f"worker {rank} sampled {recv_object(socket)['tokens'].tolist()}")
        send_object(socket, print, allow_pickle=True)
        print(f"worker {rank} refused a pickle: {recv_object(socket)['error']}")
        send_object(socket, None)
        recv_object(socket)


def main():
    # Only this user can enter the folder, and so reach the sockets.
    with tempfile.TemporaryDirectory() as folder, zmq.Context() as context:
        addresses = [f"ipc://{folder}/{rank}" for rank in range(WORKERS)]
        workers = [
            subprocess.Popen([sys.executable, __file__, str(rank), address])
            for rank, address in enumerate(addresses)
        ]
        try:
            for rank, address in enumerate(addresses):
                ask(context, rank, address)
        finally:
            for worker in workers:
                worker.terminate()
                worker.wait()


if __name__ == "__main__":
    if len(sys.argv) == 3:
        serve(int(sys.argv[1]), sys.argv[2])
    else:
        main()
