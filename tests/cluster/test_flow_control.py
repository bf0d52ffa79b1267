"""A replica's reply waits for the gateway, without Ray."""

import asyncio
from types import SimpleNamespace

import pytest


@pytest.mark.parametrize("ending", ["the client leaves", "the gateway dies"])
def test_a_reply_goes_on_only_as_its_receipts_come_back(monkeypatch, ending):
    from polyrank.cluster import flow_control
    from polyrank.cluster.replica import _Exchange

    actor = SimpleNamespace(__ray_call__=SimpleNamespace(remote=lambda function, number: function(None, number)))
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(current_actor=actor))
    part = {"type": "http.response.body", "body": bytes(flow_control.WINDOW_BYTES // 2), "more_body": True}

    async def reply(exchange):
        for _ in range(99):
            await exchange.send(part)

    async def sent(exchange):
        for _ in range(9):
            await asyncio.sleep(0)
        return [exchange.outbox.get_nowait() for _ in range(exchange.outbox.qsize())]

    async def relay():
        exchange = _Exchange([], holding=False)
        task = asyncio.create_task(reply(exchange))
        first, second, receipt, *more = await sent(exchange)
        assert [first, second, *more] == [part] * 4
        if ending == "the gateway dies":
            monkeypatch.setattr(flow_control, "RECEIPT_SECONDS", 0)
        flow_control.send_back(receipt)
        receipt, *more = await sent(exchange)
        assert (receipt["type"], more) == (flow_control.RECEIPT, [part] * 2)
        if ending == "the gateway dies":
            with pytest.raises(TimeoutError):
                await task
        exchange.close()
        assert await sent(exchange) == [] and task.done() and not flow_control._awaited

    asyncio.run(relay())
