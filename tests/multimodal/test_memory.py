"""Media are decoded within a memory budget, and only while somebody waits for them."""

import asyncio
import threading

import pytest
from PIL import Image

from polyrank.cancellation import checkpoint
from polyrank.fairness import FairExecutor, Share
from polyrank.multimodal import image_decoding, memory
from polyrank.multimodal.loader import MediaLoader, Requester


class Items:
    """Items that reserve memory on threads of their own, and keep it until they are ended."""

    def __init__(self, capacity):
        self._budget = memory.DecodingBudget(capacity)
        self.threads = FairExecutor(8, "test")
        self.waiting = threading.Event()

    def start(self, tenant, size):
        """Returns once the item has its memory or waits for it. The result has the job, and events for both ends."""
        holding, end = threading.Event(), threading.Event()

        def decode():
            with self._budget.item(tenant):
                memory.reserve(size)
                holding.set()
                end.wait(60)

        self.waiting.clear()
        job = self.threads.submit(Share(tenant), decode)
        while not (holding.wait(0.001) or self.waiting.is_set()):
            pass
        return job, holding, end


def test_the_budget_keeps_room_for_other_tenants_and_lets_a_huge_item_go_alone(monkeypatch):
    items = Items(100)
    monkeypatch.setattr(memory, "checkpoint", lambda: (items.waiting.set(), checkpoint()))
    _, first, end_first = items.start("noisy", 50)
    _, other, end_other = items.start("quiet", 20)
    _, second, end_second = items.start("noisy", 30)
    assert first.is_set() and other.is_set() and not second.is_set()
    end_first.set()
    assert second.wait(60)

    abandoned, never, _ = items.start("third", 60)
    abandoned.cancel()
    assert abandoned.exception(60) and not never.is_set()
    _, huge, end_huge = items.start("third", 500)
    assert not huge.is_set()
    for end in end_other, end_second, end_huge:
        end.set()
    assert huge.wait(60)


def test_an_image_reserves_by_its_header_and_is_put_on_white_in_strips(monkeypatch):
    reserved = []
    monkeypatch.setattr(memory, "reserve", reserved.append)
    monkeypatch.setattr(image_decoding, "_COMPOSITED_PIXELS", 70)
    image = Image.merge("RGBA", [Image.effect_noise((30, 25), 90) for _ in range(4)])
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert image_decoding.as_seen(image).tobytes() == expected.tobytes()
    assert reserved == [16 * 30 * 25]


def test_an_item_is_processed_until_its_last_waiter_has_left():
    class Endless:
        name, precomputed, is_slow = "image", (), False
        working, stopped = threading.Event(), threading.Event()

        def process(self, *_):
            self.working.set()
            try:
                while not self.stopped.wait(0.001):
                    checkpoint()
            finally:
                self.stopped.set()

    async def scenario():
        requester = Requester(Share("a"), Share("a"), b"scope", None)
        first, second = (asyncio.create_task(loader.load(Endless(), "image", b"x", {}, requester)) for _ in range(2))
        while loader.hits.lookups < 2 or not Endless.working.is_set():
            await asyncio.sleep(0.001)
        first.cancel()
        await asyncio.wait([first])
        assert not Endless.stopped.wait(0.02)
        second.cancel()
        with pytest.raises(asyncio.CancelledError):
            await second
        assert Endless.stopped.is_set()

    loader = MediaLoader(None, 1 << 20)
    try:
        asyncio.run(scenario())
    finally:
        Endless.stopped.set()
        loader.close()
