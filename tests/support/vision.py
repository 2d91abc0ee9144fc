"""Tiny random models that see, pictures for them, and transformers' reading of a chat with pictures."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from tokenizers import Tokenizer

from quantmesh.driver import Driver
from quantmesh_gateway.text.conversation import Conversation
from quantmesh_gateway.text.generation import GenerationRequest, plan
from quantmesh_gateway.text.model_text import ModelText
from quantmesh_gateway.text.prompts.encoder import PromptEncoder
from quantmesh_gateway.text.sandbox import Sandbox
from tests.support import converter, loading, processors, tiny
from tests.support.vision_families import SEEING

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SANDBOX = Sandbox()
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def picture(width, height, seed=0):
    """Makes a picture with both broad and fine features."""
    generator = np.random.default_rng(seed)
    broad = Image.fromarray(generator.integers(0, 200, (5, 7, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(broad) // 2 + generator.integers(0, 128, (height, width, 3), np.uint8))


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def said(*pieces, role="user"):
    """Makes a message in OpenAI's form, of texts, and of pictures or their files."""
    parts = [
        {"type": "text", "text": piece}
        if isinstance(piece, str)
        else {"type": "image_url", "image_url": {"url": data_url(piece)}}
        for piece in pieces
    ]
    return {"role": role, "content": parts}


CHAT = [
    said("Look at ", picture(150, 100), " and ", picture(330, 480, seed=1)),
    said("A lighthouse.", role="assistant"),
    said(picture(40, 90, seed=2), "And this one?"),
]


def download_smolvlm():
    """Downloads SmolVLM-256M-Instruct from the Hub, and gives its folder."""
    for name in ("preprocessor_config", "processor_config", "chat_template", "added_tokens"):
        hf_hub_download(SMOLVLM, f"{name}.json")
    return tiny.download(SMOLVLM)


def sign(text, size=(1024, 768), colour="red"):
    """Draws a picture that a real model can describe: a disc, with a text below it."""
    image = Image.new("RGB", size, "white")
    width, height = size
    drawing = ImageDraw.Draw(image)
    drawing.circle((width / 2, height / 3), height / 4, colour)
    drawing.text((width / 2, height * 0.8), text, "black", anchor="mm", font_size=height // 7)
    return image


def make_tokenizer(family):
    backend = Tokenizer.from_str(tiny.tokenizer_json())
    backend.add_special_tokens(list(family.tokens.values()))
    named = {name: token for name, token in family.tokens.items() if name.endswith("_token")}
    template = _TEMPLATE.replace("IMAGE", family.written)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<s>",
        chat_template=template,
        extra_special_tokens=named,
    )


def make_config(family, **text):
    tokenizer = make_tokenizer(family)
    settings = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048} | family.text | text
    if "vocab_size_per_layer_input" in settings:
        settings["vocab_size_per_layer_input"] = len(tokenizer)
    text_config = tiny.make_config(**settings).get_text_config()
    ids = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in family.tokens if name.endswith("_token")}
    return transformers.AutoConfig.for_model(
        family.wrapper,
        text_config=text_config.to_dict(),
        vision_config=dict(family.vision),
        tie_word_embeddings=text_config.tie_word_embeddings,
        **ids,
        **family.settings,
    )


def save(folder, name, family=None, **text):
    """Saves a model with its tokenizer and its image processor's settings. `text` changes its decoder."""
    family = family or SEEING[name]
    config = make_config(family, **text)
    model = tiny.randomize(config, family.text["model_type"])
    for key, parameter in model.named_parameters():
        if parameter.ndim > 3:
            parameter.data.normal_(0, parameter[0].numel() ** -0.5)
        elif "pos" in key.replace("post", ""):
            parameter.data.normal_(0, 0.5)
        elif "vision_tower" in key and key.endswith("weight") and parameter.ndim == 1 and name == "gemma3":
            parameter.data += 1
    for key, buffer in model.named_buffers():
        if key.endswith(("put_min", "put_max")):
            buffer.uniform_(1, 2).mul_(-1 if key.endswith("min") else 1)
        elif key.endswith("std_scale"):
            buffer.normal_(1, 0.2)
    model.save_pretrained(folder)
    if name == "qwen4_exp":
        tiny.publish_qwen4_layer_types(folder)
    if name in ("gemma3", "lfm2_vl"):
        # The published checkpoints have SigLIP one level deeper, and llama.cpp's converter takes only that.
        tensors = load_file(Path(folder, "model.safetensors"))
        deeper = {
            re.sub(r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.", key): tensors[key]
            for key in tensors
        }
        tiny.edit_tensors(folder, dict.fromkeys(tensors) | deeper)
    make_tokenizer(family).save_pretrained(folder)
    settings = json.loads(processors.image_processor(family, family.tiny).to_json_string())
    Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
    return Path(folder)


def to_gguf(folder, target, outtype="f32"):
    """Runs llama.cpp's converter for the model and for its projector, and gives the model's file."""
    target.mkdir(exist_ok=True)
    converter.convert(folder, target / f"mmproj-tiny-{outtype}.gguf", outtype, flags=["--mmproj"])
    return converter.convert(folder, target / f"tiny-{outtype}.gguf", outtype)


def read_chat(processor, messages):
    """Gives the inputs that transformers makes of messages in OpenAI's form."""
    images = []

    def as_part(part):
        if part["type"] == "text":
            return part
        file = base64.b64decode(part["image_url"]["url"].partition(",")[2])
        images.append(Image.open(io.BytesIO(file)))
        return {"type": "image"}

    parts = [message | {"content": list(map(as_part, message["content"]))} for message in messages]
    text = processor.apply_chat_template(parts, add_generation_prompt=True)
    return processor(text=[text], images=[images], return_tensors="pt")


def expected(folder, name, messages, reply=(), model=None, family=None):
    """Gives transformers' tokens for a chat, and its log-probabilities after each of them and of the reply's."""
    family = family or SEEING[name]
    model = model or tiny.load(folder)
    inputs = read_chat(processors.processor(family, make_tokenizer(family), family.tiny, model.config), messages)
    prompt = inputs["input_ids"][0].tolist()
    for key, added in {"input_ids": reply, "attention_mask": 1, "mm_token_type_ids": 0, "token_type_ids": 0}.items():
        if key in inputs:
            inputs[key] = torch.cat([inputs[key], torch.tensor(added).long().expand(1, len(reply))], dim=1)
    if family.wrapper == "gemma4_unified":
        # Left to itself, this model's `forward` lets all layers see both ways. Its masks for `generate`, its
        # documentation and llama.cpp agree that only the sliding layers do.
        embeddings = torch.empty(*inputs["input_ids"].shape, 0)
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, embeddings, None, None, None, mm_token_type_ids=inputs["mm_token_type_ids"]
        )
    with torch.no_grad():
        return prompt, model(**inputs).logits[0].float().log_softmax(-1).numpy()


class Opened:
    """A model in the test's own process, with the text code and the driver that `LLM` has."""

    def __init__(self, model, engine=None, **options):
        self.engine = engine or loading.engine(model, **options)
        text = loading.served_text(model, **options)
        self.text = ModelText(PromptEncoder(text, SANDBOX), self.engine.vocab_size, self.engine.max_model_len)
        self.driver = Driver(self.engine, self.text)

    @property
    def encoded_tiles(self):
        return self.engine.image_encoder.encoded_tiles

    def plan(self, messages, cache_salt="", **params):
        params = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 20} | params
        return plan(self.text, GenerationRequest([Conversation(messages)], params, cache_salt=cache_salt))

    def chat_all(self, chats, **params):
        """Runs chats side by side, and gives each one's whole completion."""
        planned = [self.plan(messages, **params) for messages in chats]
        joined = {}
        for generation, piece in self.driver.run(planned):
            if joined.setdefault(generation, piece) is not piece:
                joined[generation].MergeFrom(piece)
        return [joined[generation] for generations in planned for generation in generations]

    def chat(self, messages, **params):
        return self.chat_all([messages], **params)[0]


def worst_error(completion, log_probabilities):
    """Compares the log-probabilities that a completion has with those of `expected`."""
    positions = [*completion.prompt_logprobs, *completion.logprobs]
    rows = log_probabilities[-len(positions) - 1 : -1]
    pairs = zip(positions, rows, strict=True)
    return max(abs(top.logprob - row[top.token_id]) for position, row in pairs for top in position.top)
