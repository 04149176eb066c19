"""The newer families inside their stock pipelines, with LoRAs, and under `surgery generate`.

The text encoders are stand-ins of the right width, from the same maker's smaller classes.
"""

import re
import shutil
import string
from types import SimpleNamespace
from unittest import mock

import diffusers
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from diffusers.modular_pipelines.minimax_h3.modular_blocks_minimax_h3 import MiniMaxH3CoreDenoiseStep
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from PIL import Image
from safetensors.torch import save_file

import surgery
from surgery.cli import main
from tests.checkpoint.editing import edit_json, findings, only
from tests.project.test_generate import pixels
from tests.runtime.models import error, load
from tests.runtime.test_generic_pipelines import ON_CPU, tiny_model
from tests.support.families import MODELS
from tests.support.generic import Noise, export_as_fp8, padding_mask
from tests.support.pipelines import t5_parts

PROMPTS = ["a red fox", "two blue cats on a wall"]
SIZE = dict(height=32, width=32, num_inference_steps=2)
PICTURE = Image.radial_gradient("L").convert("RGB").resize((32, 32))
VIDEO_VAE = dict(base_dim=8, dim_mult=[1, 1, 1, 1], num_res_blocks=1)


def qwen_parts(width, layers=2, kind=transformers.Qwen3Model, **changes):
    pieces = {piece: index for index, piece in enumerate(["<pad>", "<unk>", *string.ascii_lowercase])}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [], unk_token="<unk>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, pad_token="<pad>", chat_template="{{ messages[0].content }}"
    )
    sizes = dict(vocab_size=len(pieces), hidden_size=width, intermediate_size=8, num_hidden_layers=layers)
    sizes |= dict(num_attention_heads=1, num_key_value_heads=1, head_dim=8)
    return dict(tokenizer=tokenizer, text_encoder=kind(kind.config_class(**sizes | changes)).eval())


def picture_vae(kind, channels):
    levels = dict(down_block_types=("DownEncoderBlock2D",) * 3, up_block_types=("UpDecoderBlock2D",) * 3)
    sizes = dict(
        block_out_channels=(4, 4, 4), layers_per_block=1, norm_num_groups=2, latent_channels=channels
    )
    return kind(**levels, **sizes, **{"shift_factor": 0.1} if kind is diffusers.AutoencoderKL else {})


def flux2_parts():
    return qwen_parts(16, layers=27) | dict(vae=picture_vae(diffusers.AutoencoderKLFlux2, 8))


def z_image_parts():
    return qwen_parts(48) | dict(vae=picture_vae(diffusers.AutoencoderKL, 16))


def qwen_image_parts():
    return qwen_parts(48) | dict(vae=diffusers.AutoencoderKLQwenImage(**VIDEO_VAE))


def krea2_parts():
    rope = dict(rope_type="default", rope_theta=100.0, mrope_section=[2, 1, 1])
    parts = qwen_parts(64, kind=transformers.Qwen3VLTextModel, rope_parameters=rope)
    return parts | dict(
        vae=diffusers.AutoencoderKLQwenImage(**VIDEO_VAE), text_encoder_select_layers=(0, 1, 2)
    )


def wan_parts():
    tokenizer, text_encoder = t5_parts(transformers.UMT5Config, transformers.UMT5EncoderModel)
    flow = dict(prediction_type="flow_prediction", use_flow_sigmas=True)
    parts = dict(
        vae=diffusers.AutoencoderKLWan(**VIDEO_VAE), scheduler=diffusers.UniPCMultistepScheduler(**flow)
    )
    return parts | dict(tokenizer=tokenizer, text_encoder=text_encoder)


def wan_parts_with_clip():
    sizes = dict(hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    encoder = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4))
    processor = transformers.CLIPImageProcessor(size=8, crop_size=8)
    return wan_parts() | dict(image_encoder=encoder.eval(), image_processor=processor)


EMBEDDINGS = Noise(0, torch.float32)(24, 48)
ANIMATION = dict(pose_video=[PICTURE] * 5, face_video=[PICTURE] * 5, segment_frame_length=5)
# By pipeline: its tiny model, changes to that model's config, the other parts, and a call.
PIPELINES = {
    "Flux2KleinPipeline": ("flux2_dev", dict(guidance_embeds=False), flux2_parts, dict(guidance_scale=1)),
    "Flux2Pipeline": ("flux2_dev", {}, flux2_parts, dict(prompt=None, prompt_embeds=EMBEDDINGS)),
    "ZImagePipeline": ("z_image", {}, z_image_parts, {}),
    "QwenImagePipeline": ("qwen_image", {}, qwen_image_parts, {}),
    "QwenImageEditPlusPipeline": (
        "qwen_image_edit",
        {},
        lambda: qwen_image_parts() | dict(processor=None),
        dict(prompt=None, prompt_embeds=EMBEDDINGS[1:], prompt_embeds_mask=padding_mask()[1:], image=PICTURE),
    ),
    "Krea2Pipeline": ("krea2", dict(in_channels=64), krea2_parts, dict(max_sequence_length=160)),
    "WanVACEPipeline": (
        "wan_vace",
        dict(vace_in_channels=96),
        wan_parts,
        dict(prompt=PROMPTS[0], num_frames=5),
    ),
    "WanAnimatePipeline": (
        "wan_animate",
        dict(in_channels=36, latent_channels=16, out_channels=16),
        wan_parts_with_clip,
        ANIMATION | dict(prompt=PROMPTS[0], image=PICTURE),
    ),
    "SkyReelsV2DiffusionForcingPipeline": (
        "skyreels_v2",
        dict(inject_sample_info=True, num_frame_per_block=1),
        wan_parts,
        dict(prompt=PROMPTS[0], num_frames=13, base_num_frames=13, ar_step=1, causal_block_size=2),
    ),
    "SkyReelsV2Pipeline": ("skyreels_v2", dict(num_frame_per_block=1), wan_parts, dict(num_frames=5)),
    "ChronoEditPipeline": ("chronoedit", {}, wan_parts_with_clip, dict(image=PICTURE, num_frames=5)),
}


def block_linears(model):
    linears = {name: module for name, module in model.named_modules() if type(module) is torch.nn.Linear}
    return {name: linear for name, linear in linears.items() if re.match(r"(layers|\w*blocks)\.", name)}


def twin_and_export(name, changes, folder):
    twin = tiny_model(MODELS[name].model_class, **MODELS[name].config | changes)
    return twin, export_as_fp8(twin, folder, block_linears(twin))


def saved_pipeline(kind, folder):
    """The stock pipeline, whose transformer has the values of the FP8 one that is saved with it."""
    torch.manual_seed(0)
    name, changes, parts, _ = PIPELINES[kind]
    twin, export = twin_and_export(name, changes, folder.with_name("export"))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = getattr(diffusers, kind)(**dict(transformer=twin, scheduler=scheduler) | parts())
    pipe.vae.eval()
    pipe.save_pretrained(folder)
    shutil.copytree(export, folder / "transformer", dirs_exist_ok=True)
    return pipe


def write_lora(path, twin):
    rng, tensors = torch.Generator().manual_seed(0), {}
    for name, linear in block_linears(twin).items():
        for leaf, shape in (("lora_A", (2, linear.in_features)), ("lora_B", (linear.out_features, 2))):
            tensors[f"transformer.{name}.{leaf}.weight"] = 0.2 * torch.randn(shape, generator=rng)
    save_file(tensors, path)
    return path


def assert_like_stock_with_and_without_a_lora(ours, stock, draw, tmp_path):
    lora, plain = write_lora(tmp_path / "lora.safetensors", stock.transformer), draw(ours)
    assert error(plain, draw(stock)) < 1e-4 and "level: fused" in surgery.explain(ours.transformer)
    for pipe in (ours, stock):
        pipe.load_lora_weights(lora.parent, weight_name=lora.name, adapter_name="style")
        pipe.set_adapters("style", 0.5)
    adapted = draw(ours)
    assert error(adapted, draw(stock)) < 1e-4 < 1e-3 < error(adapted, plain)
    ours.unload_lora_weights()
    assert torch.equal(draw(ours), plain)


@pytest.mark.parametrize("kind", PIPELINES)
def test_a_pipeline_equals_the_stock_one(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", 32 * 32)
    stock = saved_pipeline(kind, tmp_path / "pipeline")
    ours = surgery.load_pipeline(tmp_path / "pipeline", **ON_CPU, activations="bf16")

    def draw(pipe):
        call = SIZE | dict(prompt=list(PROMPTS)) | PIPELINES[kind][-1]
        found = torch.as_tensor(pipe(**call, generator=torch.Generator().manual_seed(0), output_type="np")[0])
        return found - found.mean((-3, -2), keepdim=True)  # a random VAE paints little but one colour

    assert_like_stock_with_and_without_a_lora(ours, stock, draw, tmp_path)


def test_a_list_of_numbers_is_a_setting_and_no_component(tmp_path):
    saved_pipeline("Krea2Pipeline", folder := tmp_path / "pipeline")
    assert findings(folder, "fault") == []
    with edit_json(folder / "model_index.json") as index:
        index["vae"] = [1, 2]
    assert "`vae` should be [library, class]" in only(folder, "fault").cause


def test_qwen_image21s_pipeline_equals_the_stock_one_through_its_prefix_cache(tmp_path):
    twin, export = twin_and_export("qwen_image21", {}, tmp_path / "export")
    vae = diffusers.AutoencoderKLQwenImage21(
        base_dim=8,
        decoder_base_dim=8,
        z_dim=16,
        num_res_blocks=1,
        latents_mean=[0] * 16,
        latents_std=[1] * 16,
    )
    tokenizer = SimpleNamespace(encode=lambda text: [0])  # the constructor asks it for two constants
    processor = mock.Mock(spec=transformers.ProcessorMixin, tokenizer=tokenizer)
    processor.apply_chat_template.return_value = [[0]]
    ours, stock = (
        diffusers.QwenImage21Pipeline(
            diffusers.FlowMatchEulerDiscreteScheduler(), vae.eval(), None, processor, model
        )
        for model in (load(export, activations="bf16"), twin)
    )

    def draw(pipe):
        call = SIZE | dict(prompt_embeds=EMBEDDINGS, prompt_embeds_mask=padding_mask(), output_type="pt")
        found = pipe(**call, generator=torch.Generator().manual_seed(0))[0]
        return found - found.mean((-2, -1), keepdim=True)

    assert_like_stock_with_and_without_a_lora(ours, stock, draw, tmp_path)


def test_minimaxs_modular_pipeline_equals_the_stock_one(tmp_path):
    twin, export = twin_and_export(
        "minimax_h3", dict(in_channels=24, audio_in_channels=32), tmp_path / "export"
    )
    ours, stock = (MiniMaxH3CoreDenoiseStep().init_pipeline() for _ in range(2))
    for pipe, model in ((ours, load(export, activations="bf16")), (stock, twin)):
        schedulers = {name: diffusers.MiniMaxH3Scheduler() for name in ("scheduler", "audio_scheduler")}
        pipe.update_components(transformer=model, **schedulers)

    def draw(pipe):
        text = dict(prompt_embeds=EMBEDDINGS[:1], text_token_tags=torch.ones(24).long())
        state = pipe(**text, **SIZE, generator=torch.Generator().manual_seed(0))
        return torch.cat([state.get(name).flatten() for name in ("latents", "audio_latents")])

    assert_like_stock_with_and_without_a_lora(ours, stock, draw, tmp_path)


@pytest.mark.parametrize(
    "kind",
    [
        "Flux2KleinPipeline",
        "ZImagePipeline",
        "QwenImagePipeline",
        "Krea2Pipeline",
        "WanVACEPipeline",
        "SkyReelsV2Pipeline",
        "ChronoEditPipeline",
    ],
)
def test_generate_draws_what_the_stock_pipeline_draws(kind, tmp_path):
    stock, out = saved_pipeline(kind, tmp_path / "pipeline"), tmp_path / "out.png"
    command = ["generate", tmp_path / "pipeline", PROMPTS[0], "--out", out, "--height", 32, "--width", 32]
    command += ["--steps", 2, "--seed", 3, "--device", "cpu", "--dtype", "float32", "--activations", "bf16"]
    call = SIZE | dict(prompt=PROMPTS[0], generator=torch.Generator().manual_seed(3))
    if "num_frames" in PIPELINES[kind][-1]:
        command, call = [*command, "--frames", 1], call | dict(num_frames=1)
    if "image" in PIPELINES[kind][-1]:
        PICTURE.save(tmp_path / "given.png")
        command, call = [*command, "--image", tmp_path / "given.png"], call | dict(image=PICTURE)
    assert main(list(map(str, command))) == 0
    expected = 255 * stock(**call, output_type="np")[0].reshape(-1, 32, 32, 3)
    assert np.abs(pixels(out) - expected).max() < 1 < expected.std()
