"""Real images, through a small Qwen2.5-VL and its own processor."""

import base64
import io

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.connectors.sglang import cpu_layers
from tests.connectors.vllm.models import COMMON

MARKS = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def write_model(folder):
    words = [*MARKS, *(f"w{number}" for number in range(len(MARKS), COMMON["vocab_size"]))]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, MARKS[0]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token=MARKS[0],
        pad_token=MARKS[0],
        extra_special_tokens=MARKS[1:],
    )
    processor = hf.Qwen2_5_VLProcessor(
        hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor()
    )
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
    config = hf.Qwen2_5_VLConfig(
        text_config=COMMON | {"rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 0},
        vision_config=vision | {"out_hidden_size": 384, "fullatt_block_indexes": [0]},
        vision_start_token_id=1,
        vision_end_token_id=2,
        image_token_id=3,
        video_token_id=4,
    )
    torch.manual_seed(7)
    model = hf.Qwen2_5_VLForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def data_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def test_an_image_hits_only_on_its_own_blocks(start_engine, prompt, tmp_path):
    model, processor = write_model(tmp_path)
    before, after = (" ".join(f"w{max(n, 5)}" for n in prompt(size)) for size in (140, 200))
    text = f"{before} <|vision_start|><|image_pad|><|vision_end|> {after}"
    pixels = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)  # 64 tokens
    first = Image.fromarray(pixels.copy())
    pixels[-1, -1, -1] ^= 1
    second = Image.fromarray(pixels)

    def expected(image):
        inputs = processor(text=[text], images=[image], return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=8, do_sample=False, eos_token_id=[])
        return output[0, -8:].tolist()

    def run(engine, image):
        return engine.run(None, text=text, image_data=data_url(image))

    args = {"model": tmp_path, "skip_tokenizer_init": False, "prepare": cpu_layers.images}
    with start_engine(**args) as one, start_engine(page_size=16, **args) as other:
        assert run(one, first) == (expected(first), 0, 0)
        assert run(other, first) == (expected(first), 384, 384)
        # One bit of one pixel differs, so only the text before the image is shared.
        assert run(other, second) == (expected(second), 128, 128)
