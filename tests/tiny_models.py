"""Tiny transformers models, and checkpoints of them that other tools have quantised."""

import torch
import transformers

TOKENS = torch.arange(3, 35).reshape(2, 16)
SIZES = dict(vocab_size=64, hidden_size=64, intermediate_size=192, num_hidden_layers=2, num_attention_heads=4)


def tiny(kind="llama", dtype=torch.float32, auto=transformers.AutoModelForCausalLM, **settings):
    """A seeded model in which no tensor is constant."""
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES | settings), dtype=dtype).eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def outputs(model, inputs=TOKENS):
    with torch.no_grad():
        return model(inputs)[0].float()


def pretrained(folder, auto=transformers.AutoModelForCausalLM, **options):
    """A folder as transformers loads it. Every tensor must have found its place."""
    model, report = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def _blocks(weight, args):
    """The weight, with a last axis for the values under each scale."""
    if args.strategy == "block":
        height, width = args.block_structure
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
        return padded.unfold(0, height, height).unfold(1, width, width).flatten(2)
    if args.strategy == "tensor":
        return weight.reshape(1, -1)
    return weight.unflatten(1, (-1, args.group_size or weight.shape[1]))


def save_compressed(model, folder, groups, **options):
    """Quantise with compressed-tensors and save. Gives the tensors as that library decodes them."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    names = list(model.state_dict())
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in (each for each in model.modules() if hasattr(each, "quantization_scheme")):
        args, weight = module.quantization_scheme.weights, module.weight.data
        whole = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
        blocks = _blocks(weight, args)
        scale, zero = calculate_qparams(blocks.amin(-1), blocks.amax(-1), args, whole)
        found = {"weight_scale": scale, "weight_zero_point": zero, "weight_global_scale": whole}
        for name, parameter in module.named_parameters():
            if name in found or name.startswith("input"):
                parameter.data.copy_(found.get(name, torch.tensor(0.3)))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **options)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: model.state_dict()[name] for name in names}
