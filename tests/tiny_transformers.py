"""Tiny transformers models with random weights, saved in the hub's format."""

import numpy as np
import pandas as pd
import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SIDE = 32
CLASSES = ["cat", "dog", "fire truck"]
LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = LAYERS | {"image_size": SIDE, "patch_size": 8}
SQUARE = {"height": SIDE, "width": SIDE}
LABELS = {"id2label": dict(enumerate(CLASSES))}

_WORDS = (
    "<pad> <unk> <start> <end> <image> . , : ? a an photo drawing image of cat dog fire truck Cat Dog Fire"
)
_VOCABULARY = {word: index for index, word in enumerate(f"{_WORDS} user assistant What Which".split())}
_TEXT = LAYERS | {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
_CHAT = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def create_tokenizer(append_end_token=False, **options):
    tokenizer = Tokenizer(models.WordLevel(_VOCABULARY, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if append_end_token:
        tokenizer.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 3)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", eos_token="<end>", **options
    )


def _create_vit():
    model = tf.ViTForImageClassification(tf.ViTConfig(**VISION, **LABELS))
    return model, tf.ViTImageProcessor(size=SQUARE)


def _create_resnet():
    config = tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], **LABELS)
    # Without a margin to crop, transformers and Dissonance get the same pixels.
    processor = tf.ConvNextImageProcessor(size={"shortest_edge": SIDE}, crop_pct=1, image_std=[0.2, 0.3, 0.4])
    return tf.ResNetForImageClassification(config), processor


def _create_bgr():
    return _create_resnet()[0], tf.MobileViTImageProcessor(size={"shortest_edge": SIDE}, crop_size=SQUARE)


def _create_dinov2():
    processor = tf.BitImageProcessor(size={"shortest_edge": SIDE}, crop_size=SQUARE)
    return tf.Dinov2Model(tf.Dinov2Config(**VISION)), processor


def _create_dino():
    return tf.ViTModel(tf.ViTConfig(**VISION), add_pooling_layer=False), tf.ViTImageProcessor(size=SQUARE)


def _create_clip(kind=tf.CLIPModel):
    model = kind(kind.config_class(text_config=_TEXT, vision_config=VISION, projection_dim=12))
    return (
        model,
        tf.CLIPImageProcessor(size={"shortest_edge": SIDE}, crop_size=SQUARE),
        create_tokenizer(append_end_token=True),
    )


def _create_siglip():
    model = tf.SiglipModel(tf.SiglipConfig(text_config=_TEXT, vision_config=VISION))
    model.logit_scale.data.fill_(2)
    model.logit_bias.data.fill_(-3)
    tokenizer = create_tokenizer(append_end_token=True, model_input_names=["input_ids"])
    return model, tf.SiglipImageProcessor(size=SQUARE), tokenizer


def _create_smolvlm():
    size = {"longest_edge": SIDE}
    images = tf.Idefics3ImageProcessor(size=size, max_image_size=size)
    processor = tf.Idefics3Processor(images, create_tokenizer(), image_seq_len=4, chat_template=_CHAT)
    text = _TEXT | {"model_type": "llama", "num_key_value_heads": 2}
    config = tf.Idefics3Config(vision_config=VISION, text_config=text, image_token_id=4, pad_token_id=0)
    return tf.Idefics3ForConditionalGeneration(config), processor


def _create_llava():
    images = tf.CLIPImageProcessor(size={"shortest_edge": SIDE}, crop_size=SQUARE)
    tokenizer = create_tokenizer(extra_special_tokens={"image_token": "<image>"})
    processor = tf.LlavaProcessor(images, tokenizer, patch_size=8, chat_template=_CHAT)
    text = _TEXT | {"model_type": "llama", "num_key_value_heads": 2}
    config = tf.LlavaConfig(vision_config=VISION, text_config=text, image_token_index=4)
    return tf.LlavaForConditionalGeneration(config), processor


_KINDS = {
    build.__name__.removeprefix("_create_"): build
    for build in (
        _create_vit,
        _create_resnet,
        _create_bgr,
        _create_dinov2,
        _create_dino,
        _create_clip,
        _create_siglip,
        _create_smolvlm,
        _create_llava,
    )
} | {
    "metaclip": lambda: _create_clip(tf.MetaClip2Model),
    "altclip": lambda: _create_clip(tf.AltCLIPModel),
    "chinese_clip": lambda: _create_clip(tf.ChineseCLIPModel),
}


def save(kind, directory):
    """Returns transformers' own model and processors."""
    torch.manual_seed(0)
    model, *others = _KINDS[kind]()
    for weight in model.parameters():
        if weight.ndim > 1:  # With the usual small weights, every image would get nearly the same scores.
            weight.data.normal_(0, weight[0].numel() ** -0.5)
    for part in (model, *others):
        part.save_pretrained(directory)
    return model.eval().requires_grad_(False), *others


def create_random_image(seed, tint=None):
    """Return upsampled noise. The channel `tint`, if given, is the brightest."""
    pixels = np.random.default_rng(seed).integers(0, 256 if tint is None else 100, (4, 4, 3), np.uint8)
    if tint is not None:
        pixels[..., tint] += 150
    return np.array(Image.fromarray(pixels).resize((SIDE, SIDE)))


def save_class_images(directory, first_seed, per_class=2):
    """A directory for each class, with its own tint. Returns two simulated people's trials on them."""
    rows = []
    for tint, name in enumerate(CLASSES):
        (directory / name).mkdir(parents=True)
        for number in range(per_class):
            item = f"{name[0]}{number}.png"
            Image.fromarray(create_random_image([first_seed, tint, number], tint)).save(
                directory / name / item
            )
            rows += [("simulated 1", item, name, name), ("simulated 2", item, CLASSES[number % 3], name)]
    return pd.DataFrame(rows, columns=["observer", "item", "response", "truth"])
