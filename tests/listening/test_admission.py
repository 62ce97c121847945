import anyio

from wasmllm.listening import Admission


def test_places_are_shared_out_again_when_a_tenant_comes_and_are_never_overdrawn():
    async def fill(admission, tenant):
        taken = 0
        while await admission.enter(tenant):
            taken += 1
        return taken

    async def main():
        admission = Admission(8, 1)
        assert await fill(admission, "old") == 8
        admission.share_among(2)
        assert await fill(admission, "new") == 0
        for _ in range(3):
            admission.leave("old")
        assert (await fill(admission, "old"), await fill(admission, "new")) == (1, 2)

    anyio.run(main)


def test_waiters_that_give_up_leave_nothing_behind():
    async def main():
        admission = Admission(1, 1)
        assert await admission.enter("shop")
        async with anyio.create_task_group() as group:
            for _ in range(50):
                group.start_soon(admission.enter, "shop")
            await anyio.lowlevel.checkpoint()
            assert admission._freed._wakers
        assert not admission._freed._wakers

    anyio.run(main)
