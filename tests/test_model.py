import pickle

import pytest
import torch
from tiny import FUSIONS, noise, tiny_model

from mpo import MPO, Memory, pool, write_tensors
from rrg import UserError
from rrg.core.vocabulary import END

PREFERENCES = torch.tensor([[1.0, 0.0], [0.3, 0.7], [0.0, 1.0]])


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("fusion", FUSIONS)
def test_cached_decoding_equals_uncached(fusion):
    model = tiny_model(fusion=fusion, views=2)
    memory = model.encode(model.features(noise(2, 2)), PREFERENCES.expand(2, -1, -1))
    tokens = torch.randint(len(model.vocabulary), (12, 7))
    whole = model.decoder(tokens, memory)
    caches, _ = model.start(memory, 12)
    for position in range(7):
        logits = model.decoder(tokens[:, position, None], memory, caches)
        torch.testing.assert_close(logits[:, 0], whole[:, position], atol=1e-4, rtol=1e-4)


def test_one_query_pvf_equals_equations_4_to_6_written_out():
    model = tiny_model(findings=False, heads=8, alpha=3.0)
    features, preference = torch.randn(2, 5, 512), PREFERENCES[:2]
    encoded, pvf = model.encoder(features), model.fusion.attention
    expanded = model.fusion.expand(20 * (preference - 0.5))[:, None].expand_as(encoded)
    patches = encoded - encoded.mean(1, keepdim=True)
    patches /= (patches.square().mean((1, 2), keepdim=True) + 1e-4).sqrt()
    query, key, value = pvf.query(expanded), pvf.key(patches), pvf.value(patches)
    heads = [(query[..., j] @ key[..., j].mT / 2**0.5).softmax(-1) @ value[..., j] for j in torch.arange(16).split(2)]
    fused = encoded + 3.0 * pvf.out(torch.cat(heads, -1))

    keys, values = zip(*(layer.cross_attention.project(fused) for layer in model.decoder.layers), strict=True)
    written_out = Memory(list(keys), list(values), torch.zeros(2, 2, 1, 16))
    tokens = torch.randint(len(model.vocabulary), (2, 6))
    ours = model(model.encode(features, preference[:, None]), tokens)
    torch.testing.assert_close(ours, model(written_out, tokens), atol=1e-3, rtol=1e-3)
    assert not torch.allclose(ours, model(model.encode(features, preference.flip(0)[:, None]), tokens), atol=1e-2)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_a_sweep_equals_one_image_and_one_preference_at_a_time(fusion):
    model, pixels = tiny_model(fusion=fusion), noise(4)
    together = model.generate(pixels, PREFERENCES.tolist())
    for image, row in zip(pixels, together, strict=True):
        for preference, found in zip(PREFERENCES.tolist(), row, strict=True):
            ((alone,),) = model.generate(image[None], [preference])
            assert (alone.ids, alone.score) == (found.ids, pytest.approx(found.score, abs=1e-3))


def test_a_beam_score_is_the_log_probability_of_its_report():
    model, pixels = tiny_model(objectives=("bleu1", "bleu4", "f1"), findings=False), noise(3)
    for image, (found,) in zip(pixels, model.generate(pixels, [(0.2, 0.3, 0.5)]), strict=True):
        tokens = torch.tensor([found.ids + (END,) * found.finished])
        memory = model.encode(model.features(image[None]), torch.tensor([[[0.2, 0.3, 0.5]]]))
        log_probs = (model(memory, tokens) + model.barred).log_softmax(2).gather(2, tokens[..., None])
        assert found.score == pytest.approx(log_probs.sum().item(), abs=1e-3)


def test_placeholders_are_barred_except_under_the_fields_protocol():
    for cleaning, expected in (("clinical", False), ("r2gen-iu", True)):
        model = tiny_model(cleaning=cleaning, findings=False)
        model.decoder.out.bias[model.vocabulary.placeholders()] += 50
        ((found,),) = model.generate(noise(1), [(1, 0)])
        assert bool({"<unk>", "xxxx"} & set(model.vocabulary.decode(found.ids))) == expected


@pytest.mark.parametrize("fusion", FUSIONS)
def test_a_new_fusion_leaves_a_trained_model_unchanged(fusion):
    base = tiny_model(fusion="none", findings=False)
    joined = MPO(tiny_model(fusion=fusion, findings=False).config).eval()
    joined.load_state_dict(base.state_dict(), strict=False)
    features, tokens = torch.randn(1, 4, 512), torch.randint(5, (3, 6))
    torch.testing.assert_close(*(model(model.encode(features, PREFERENCES[None]), tokens) for model in (base, joined)))


def test_a_checkpoint_describes_itself(tmp_path):
    model = tiny_model(fusion="concat", views=2)
    model.save(tmp_path / "model.safetensors")
    loaded = MPO.load(tmp_path / "model.safetensors")
    assert (loaded.config, loaded.origin) == (model.config, model.origin)
    assert loaded.generate(noise(2, 2), [(1, 0)]) == model.generate(noise(2, 2), [(1, 0)])


@pytest.mark.parametrize(
    ("pixels", "preference", "message"),
    [
        (noise(1) / 255, (1, 0), "from 0 to 255"),
        ((noise(1) - 128.0) / 50, (1, 0), "from 0 to 255"),
        (noise(1) * torch.nan, (1, 0), "from 0 to 255"),
        (noise(1)[0], (1, 0), r"\[studies, 1, 64, 64\]"),
        (noise(1, views=2), (1, 0), r"\[studies, 1, 64, 64\]"),
        (noise(1), (-1, 2), "not negative"),
        (noise(1), (torch.nan, 1), "finite"),
        (noise(1), (1, 0, 0), "2 objectives"),
    ],
)
def test_generate_refuses_what_it_would_misread(pixels, preference, message):
    with pytest.raises(UserError, match=message):
        tiny_model().generate(pixels, [preference])


def test_generate_takes_grey_values_and_preferences_of_any_type():
    model = tiny_model()
    assert model.generate(noise(2).float(), torch.eye(2)) == model.generate(noise(2), [(2, 0), "f1=1"])


@pytest.mark.parametrize(("side", "grid"), [(7, 3), (14, 7), (37, 7), (2, 2)])
def test_pooling_is_adaptive_average_pooling(side, grid):
    maps = torch.randn(2, 5, side, side)
    expected = torch.nn.functional.adaptive_avg_pool2d(maps, grid).flatten(2).mT
    torch.testing.assert_close(pool(maps.flatten(2).mT, grid), expected)


def with_nan(path):
    model = tiny_model()
    model.decoder.out.bias[3] = torch.nan
    model.save(path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "no checkpoint"),
        (lambda path: path.write_bytes(b""), "damaged or half copied"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "damaged or half copied"),
        (lambda path: path.write_bytes(pickle.dumps(Trap(path.with_name("ran")))), "is a pickle"),
        (lambda path: torch.save(Trap(path.with_name("ran")), path), "is a pickle"),
        (lambda path: write_tensors(path, {}, {"format": 99}), "format 99.*upgrade"),
        (lambda path: write_tensors(path, {}, {}), "no format version"),
        (lambda path: write_tensors(path, {}, {"format": 1}), "not a whole model checkpoint"),
        (lambda path: write_tensors(path, {}, {"format": 1, "step": 3}), "state for resuming"),
        (with_nan, "NaN or infinity in decoder.out.bias"),
    ],
)
def test_a_bad_checkpoint_gets_one_line(tmp_path, spoil, message):
    path = tmp_path / "model.safetensors"
    tiny_model().save(path)
    spoil(path)
    with pytest.raises(UserError, match=message):
        MPO.load(path)
    assert not (tmp_path / "ran").exists()


def test_sampling_with_a_cache_filled_in_place_follows_teacher_forcing():
    model = tiny_model(views=2, findings=False, max_length=40)
    model.decoder.out.bias.data[END] = -100
    memory = model.encode(model.features(noise(2, 2)), PREFERENCES.expand(2, -1, -1))
    steps = []
    with model.decoder.out.register_forward_hook(lambda layer, inputs, logits: steps.append(logits)):
        tokens = model.sample(memory, 2).ids
    assert tokens.shape[1] == model.config.max_length and len(tokens.unique()) > 2
    torch.testing.assert_close(torch.cat(steps, dim=1), model(memory, tokens), atol=1e-4, rtol=1e-4)
