import copy

import torch

import workbench as wb


def test_two_processes_of_distributed_data_parallel(python, device, tmp_path):
    model, x = wb.bench.bigvgan.Generator(8, (2,), True), torch.randn(4, 100, 9)
    torch.save((model, x), tmp_path / "start.pt")
    script = f"""
        import torch, torch.distributed as dist, workbench as wb
        from workbench.models.vocoder import training

        def train(rank):
            dist.init_process_group("gloo", "file://{tmp_path}/meeting", rank=rank, world_size=2)
            torch.backends.cudnn.allow_tf32 = False
            model, x = torch.load("start.pt", weights_only=False, map_location="{device}")
            training.MIN_MULTIPLY_ADDS["cpu"], patch = 0, wb.accelerate(model)
            shared = torch.nn.parallel.DistributedDataParallel(model)
            optimiser = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(6):
                optimiser.zero_grad()
                shared(x[rank::2]).square().mean().backward()
                optimiser.step()
                with torch.no_grad():
                    y = shared(x)
            assert "in training: fused" in repr(patch)
            torch.save((model.state_dict(), y), f"{{rank}}.pt")
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, nprocs=2)
    """
    python(script, GLOO_SOCKET_IFNAME="lo")
    start, optimiser = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(6):
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()
    first, second = (torch.load(tmp_path / f"{rank}.pt", map_location="cpu") for rank in (0, 1))
    torch.testing.assert_close(first[0], second[0], atol=0, rtol=0)
    torch.testing.assert_close(first, (model.state_dict(), model(x)), atol=1e-6, rtol=1e-4)
    assert (first[0]["activation_post.act.alpha"] - start["activation_post.act.alpha"]).abs().max() > 1e-4
