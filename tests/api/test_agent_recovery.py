"""Streams of the Responses and Messages APIs while their engine is stopped and killed, and while the server drains."""

import os
import signal

import pytest

from tests.support import agents
from tests.support.servers import SLOW_STEPS

CHAT = [{"role": "user", "content": "@@count@@"}]


def read_until(events, seen, wanted):
    for event in events:
        seen.append(event)
        if wanted(event):
            return
    raise AssertionError(seen)


@pytest.mark.slow
def test_streams_keep_their_clients_waiting_outlive_the_engine_and_finish_in_a_drain(tmp_path):
    with agents.start(tmp_path, engine_code=SLOW_STEPS) as server:
        server.ready()
        response = server.events("/v1/responses", {"input": CHAT}, agents.AUTHORIZATION)
        message = server.events("/v1/messages", {"messages": CHAT}, agents.AUTHORIZATION)
        response_events, message_events = [], []
        read_until(response, response_events, lambda event: event["type"] == "response.output_text.delta")
        read_until(message, message_events, lambda event: "text" in event.get("delta", {}))

        engine_pid = server.engine_pid
        os.kill(engine_pid, signal.SIGSTOP)
        read_until(response, response_events, lambda event: event["type"] == "response.in_progress")
        read_until(message, message_events, lambda event: event["type"] == "ping")
        os.kill(engine_pid, signal.SIGKILL)
        read_until(response, response_events, lambda event: "delta" in event)
        assert server.metrics()["vllm:prompt_tokens_total"] > 0
        server.process.terminate()
        response_events += response
        message_events += message

        counted = "".join(agents.COUNTING)
        assert "".join(event.get("delta", "") for event in response_events) == f"Count.{counted}"
        assert [event["sequence_number"] for event in response_events] == [*range(len(response_events))]
        assert response_events[-1]["type"] == "response.completed"
        assert "".join(event.get("delta", {}).get("text", "") for event in message_events) == counted
        assert message_events[-1]["type"] == "message_stop"
        assert server.process.wait(60) == 0 and server.engine_pid != engine_pid
