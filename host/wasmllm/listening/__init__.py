"""What every address of the host shares: connections, admission, bodies and stopping."""

from wasmllm.listening.admission import Admission
from wasmllm.listening.client import BodyTooLarge, Client, ClientLeft, Visit
from wasmllm.listening.server import Start, Work, authority, listen, own_authority, serve, url_of

__all__ = [
    "Admission",
    "BodyTooLarge",
    "Client",
    "ClientLeft",
    "Start",
    "Visit",
    "Work",
    "authority",
    "listen",
    "own_authority",
    "serve",
    "url_of",
]
