from contextlib import ExitStack
from dataclasses import replace

import pytest

from tests.support.engines import request
from wasmllm.backends.ray.routing import Sessions
from wasmllm.config.compute import Replicas
from wasmllm.config.runtime import Tables
from wasmllm.inference import Chat, EmbedRequest, Message


def key(asked, sessions=None):
    with (sessions or Sessions()).of(asked, Replicas(target_ongoing_requests=2)) as session:
        return session


def chat(*texts):
    roles = ("system", "user", "assistant", "user")
    return request(Chat(tuple(map(Message, roles, [(text,) for text in texts]))))


def test_a_conversation_keeps_its_key_as_it_grows():
    assert key(chat("rules", "one")) == key(chat("rules", "one", "answer", "two"))
    assert key(chat("rules", "one")) != key(chat("rules", "other"))
    assert key(chat("rules", "one")) != key(replace(chat("rules", "one"), tenant="another"))
    assert key(EmbedRequest(model="model", tenant="shop", texts=("a",))) == ""


def test_a_popular_prefix_spills_over_and_comes_back():
    sessions, replicas = Sessions(), Replicas(target_ongoing_requests=2)
    with ExitStack() as running:
        keys = [running.enter_context(sessions.of(request(), replicas)) for _ in range(5)]
    assert [keys.index(each) for each in keys] == [0, 0, 2, 2, 4]
    assert key(request(), sessions) == keys[0]


def test_a_replica_does_not_start_if_ray_has_moved_what_keeps_it_to_loopback(monkeypatch):
    from wasmllm.backends.ray import replica

    monkeypatch.setattr(replica.ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.delattr(replica.serve_replica, "add_port_to_grpc_server")
    with pytest.raises(RuntimeError, match="cannot keep the replicas"):
        replica.Replica(Tables())
