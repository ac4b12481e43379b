"""attnd.diffusers on the real package's pipelines, with tiny configs and random weights."""

import functools

import diffusers
import pytest
import torch
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.models.attention_dispatch import AttentionBackendName
from diffusers.models.attention_processor import AttnProcessor

import attnd
from attnd.diffusers import ServerAttention
from oracle import TOLERANCE, error

pytestmark = pytest.mark.also_embedded

CLOSE = TOLERANCE[torch.float32]
NO_TEXT = {"text_encoder": None, "tokenizer": None}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}


def wan_model():
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
    return diffusers.WanTransformer3DModel(**HEADS, **sizes, rope_max_seq_len=16)


def unet_model():
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=8,
    )


def autoencoder():
    return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, shift_factor=0.0)


def wan():
    """Its video has 2 by 3 by 4 tokens, and its prompt as many."""
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.WanPipeline(
        **NO_TEXT, vae=None, scheduler=scheduler, transformer=wan_model()
    )
    prompts = {name: torch.randn(1, 24, 8) for name in ("prompt_embeds", "negative_prompt_embeds")}
    return pipeline, prompts, {"num_frames": 5, "height": 48, "width": 64, "output_type": "latent"}


def flux():
    sizes = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}
    model = diffusers.FluxTransformer2DModel(**HEADS, **sizes, in_channels=16, num_single_layers=1)
    scheduler, second = (
        diffusers.FlowMatchEulerDiscreteScheduler(),
        {f"{x}_2": None for x in NO_TEXT},
    )
    pipeline = diffusers.FluxPipeline(
        scheduler, autoencoder(), **NO_TEXT, **second, transformer=model
    )
    prompts = {"prompt_embeds": torch.randn(1, 5, 8), "pooled_prompt_embeds": torch.randn(1, 8)}
    return pipeline, prompts, {"height": 8, "width": 8, "output_type": "pt"}


def stable_diffusion():
    unchecked = {
        "safety_checker": None,
        "feature_extractor": None,
        "requires_safety_checker": False,
    }
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = diffusers.StableDiffusionPipeline(
        autoencoder(), **NO_TEXT, unet=unet_model(), scheduler=scheduler, **unchecked
    )
    prompts = {name: torch.randn(1, 5, 8) for name in ("prompt_embeds", "negative_prompt_embeds")}
    return pipeline, prompts, {"output_type": "pt"}


def build(make, device):
    """The pipeline, and a function that runs it."""
    pipeline, prompts, options = make()
    pipeline.to(device).set_progress_bar_config(disable=True)
    options |= {name: x.to(device) for name, x in prompts.items()} | {"num_inference_steps": 2}
    return pipeline, lambda: pipeline(**options, generator=torch.manual_seed(1))[0]


@pytest.fixture(autouse=True)
def _exact_convolutions():
    """TF32 would round a last bit's difference up to a thousandth."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize(
    ("make", "layers", "passes"), [(wan, 4, 4), (flux, 3, 2), (stable_diffusion, 8, 2)]
)
def test_a_pipeline_gives_what_it_does_locally(client, device, make, layers, passes):
    pipeline, run = build(make, device)
    want = run()
    with ServerAttention(client, pipeline) as remote:
        assert error(run(), want) < CLOSE
    assert run().equal(want)
    assert list(remote.operators.values()) == [attnd.Dense()] * layers
    assert remote.paths.total() == layers * passes


def test_an_operator_is_that_of_self_attention_alone(client, device):
    pipeline, run = build(wan, device)
    dense, op = run(), attnd.Neighborhood(grid=(2, 3, 4), size=(1, 3, 3))
    with ServerAttention(client, pipeline, op) as remote:
        got = run()
    assert remote.operators["transformer.blocks.1.attn1"] == op
    assert remote.operators["transformer.blocks.1.attn2"] == attnd.Dense()

    places = torch.cartesian_prod(*map(torch.arange, op.grid))
    mask = ((places - places[:, None]).abs() <= torch.tensor([0, 1, 1])).all(2).to(device)
    for block in pipeline.transformer.blocks:
        block.attn1.register_forward_pre_hook(lambda _, args: (*args[:2], mask, *args[3:]))
    assert error(got, run()) < CLOSE < error(got, dense) / 10
    with (
        pytest.raises(NotImplementedError, match="Neighborhood together with a mask"),
        ServerAttention(client, pipeline, op),
    ):
        run()


def test_a_function_chooses_for_each_layer(client):
    (pipeline, run), asked, op = build(flux, "cpu"), [], attnd.Moba(chunk_tokens=4, top_k=2)

    def choose(name, tokens):
        asked.append(tokens)
        return op if "single" in name else None

    with ServerAttention(client, pipeline.transformer, choose) as remote:
        run()
    assert asked == [5 + 4 * 4] * 6
    assert [name for name, x in remote.operators.items() if x == op] == [
        "single_transformer_blocks.0.attn"
    ]


def test_training_with_a_padded_prompt_and_checkpoints(client, device):
    model = unet_model().to(device)
    model.enable_gradient_checkpointing()
    x, text = torch.randn(2, 4, 8, 8, device=device), torch.randn(2, 5, 8, device=device)
    mask = (torch.arange(5) < torch.tensor([[5], [2]])).to(device)

    def gradients():
        loss = model(x, 3, text, encoder_attention_mask=mask).sample.square().sum()
        return torch.cat([y.flatten() for y in torch.autograd.grad(loss, [*model.parameters()])])

    with ServerAttention(client, model):
        got = gradients()
    assert error(got, gradients()) < CLOSE


@pytest.mark.server_only
def test_blocks_that_were_compiled_before_share_one_graph(client, device):
    torch.compiler.reset()
    (pipeline, run), op, graphs = build(wan, device), attnd.Neighborhood(size=[5]), []
    with ServerAttention(client, pipeline, op):
        want = run()
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    pipeline.transformer.compile_repeated_blocks(fullgraph=True, backend=backend)
    dense = run()
    before = len(graphs)
    with ServerAttention(client, pipeline, op) as remote:
        assert error(run(), want) < CLOSE
    assert len(remote.operators) == 4
    assert run().equal(dense)
    assert len(graphs) == 2 * before


def test_backends_and_hooks_are_as_they_were_afterwards(client):
    pipeline, run = build(wan, "cpu")
    want, blocks = run(), pipeline.transformer.blocks
    own = blocks[0].attn1.forward = functools.partial(blocks[0].attn1.forward)
    blocks[1].attn1.processor._attention_backend = AttentionBackendName.FLASH  # Not installed.
    with ServerAttention(client, pipeline) as remote:
        HookRegistry.check_if_exists_or_initialize(blocks[0].attn2).register_hook(ModelHook(), "x")
        hooked = blocks[0].attn2.forward
        assert error(run(), want) < CLOSE
    assert (blocks[0].attn1.forward, blocks[0].attn2.forward) == (own, hooked)
    assert "forward" not in vars(blocks[1].attn1)
    assert blocks[1].attn1.processor._attention_backend == AttentionBackendName.FLASH
    blocks[1].attn1.processor._attention_backend = None
    assert run().equal(want)
    assert remote.paths.total() == 16


def test_a_block_that_attnd_had_no_part_in_is_an_error(client):
    pipeline, run = build(stable_diffusion, "cpu")
    with pytest.raises(RuntimeError, match="No layer reached"), ServerAttention(client, pipeline):
        pass
    with pytest.raises(KeyError), ServerAttention(client, pipeline):
        raise KeyError
    own = pipeline.unet.attn_processors
    pipeline.unet.set_attn_processor(
        {n: AttnProcessor() if "attn1" in n else x for n, x in own.items()}
    )
    with (
        pytest.raises(RuntimeError, match="No layer used"),
        ServerAttention(client, pipeline, attnd.Neighborhood()),
    ):
        run()
    pipeline.unet.set_attn_processor(AttnProcessor())
    with pytest.raises(RuntimeError, match="No layer reached"), ServerAttention(client, pipeline):
        run()


def test_refusals(client):
    model = wan_model()
    for op in attnd.Dense, attnd.Linear(), "dense":
        with pytest.raises(TypeError, match="not a softmax operator"):
            ServerAttention(client, model, op)
    with pytest.raises(TypeError, match="no attention layer"):
        ServerAttention(client, torch.nn.Linear(1, 1))
    first = ServerAttention(client, model)
    with pytest.raises(ValueError, match="already has a ServerAttention"):
        ServerAttention(client, model)
    first.close()
    model.blocks[1].attn1.processor._parallel_config = object()
    with pytest.raises(NotImplementedError, match="context parallelism"):
        ServerAttention(client, model)
    assert not any("forward" in vars(x) for x in model.modules())
