// An exported model in JavaScript, for Node and for the browser. docs/export.md is the contract that it follows.

export const NOTICE = "Unverified draft for a radiologist, never a diagnosis. Research software, not a medical device.";

export class Model {
  /** `ort` is onnxruntime-node or onnxruntime-web, and `read(name)` gives the bytes of a file of the export. */
  static async load(ort, read) {
    const description = JSON.parse(new TextDecoder().decode(await read("model.json")));
    if (description.format > 2) throw new Error(`the export has format ${description.format}, and this host reads 2`);
    if (!description.spelling) throw new Error("an export of release 1 has no preprocess.onnx; export the model again");
    const preprocess = await ort.InferenceSession.create(await read("preprocess.onnx"));
    const report = await ort.InferenceSession.create(await read("report.onnx"));
    return Object.assign(new Model(), { ort, description, preprocess, report });
  }

  /** One view as the model sees it, from an RGBA image such as an ImageData. */
  async see({ width, height, data }) {
    if (Math.min(width, height) < Math.max(8, width / 10, height / 10)) {
      throw new Error(`an image of ${width} x ${height} pixels is too small or too narrow to be a radiograph`);
    }
    const grey = new Uint8Array(width * height);
    let coloured = 0;
    for (let i = 0; i < grey.length; i++) {
      const onBlack = (channel) => Math.round((data[4 * i + channel] * data[4 * i + 3]) / 255);
      const red = onBlack(0), green = onBlack(1), blue = onBlack(2);
      grey[i] = (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16;
      if (Math.max(red, green, blue) - Math.min(red, green, blue) > 20) coloured++;
    }
    const { pixels } = await this.preprocess.run({ image: new this.ort.Tensor("uint8", grey, [height, width]) });
    const sorted = pixels.data.slice().sort();
    const level = (share) => sorted[Math.round(share * (sorted.length - 1))];
    if (level(1) - level(0) <= 2) throw new Error("the image is blank");

    const warnings = [];
    if (coloured > grey.length / 10) {
      warnings.push("the image is in colour, so it may be a photograph and not a radiograph");
    }
    if (2 * Math.max(width, height) < this.description.preprocessing.size) {
      warnings.push(`the image has only ${width} x ${height} pixels, far fewer than the model takes`);
    }
    if (level(0.99) - level(0.01) < 40) {
      warnings.push("the image has hardly any contrast: it is nearly all black, white or grey");
    }
    return { pixels: pixels.data, warnings };
  }

  /** The report on one study: its views from `see`, frontal first, a weight for each objective, and its indication. */
  async draft(seen, weights, indication = "") {
    const { views, objectives, preprocessing, vocabulary, spelling, observations, indication: length } = this.description;
    if (indication && !length) throw new Error("this model reads no indication; leave it out");
    if (seen.length > views) throw new Error(`${seen.length} images were given, but the model takes ${views} per study`);
    const total = weights.reduce((sum, weight) => sum + weight, 0);
    if (weights.length !== objectives.length || weights.some((weight) => weight < 0) || !(0 < total && total < Infinity)) {
      throw new Error(`give a weight for each of ${objectives.join(", ")}, not negative and not all zero`);
    }

    const { size } = preprocessing;
    const pixels = new Uint8Array(views * size * size);
    for (let view = 0; view < views; view++) pixels.set((seen[view] ?? seen[0]).pixels, view * size * size);
    const outputs = await this.report.run({
      pixels: new this.ort.Tensor("uint8", pixels, [1, views, size, size]),
      preference: new this.ort.Tensor("float32", weights.map((weight) => weight / total), [1, weights.length]),
      ...(length && { indication: new this.ort.Tensor("int64", indicationIds(indication, vocabulary, length), [1, length]) }),
    });
    if (!(outputs.score.data[0] > -1e30)) throw new Error("the exported model computes NaN or infinity");

    const tokens = Array.from(outputs.tokens.data, Number).filter((id) => id !== 0); // 0 ends and pads a report
    const draft = {
      report: tidy(tokens, spelling),
      sections: sections(tokens, vocabulary, spelling),
      tokens,
      score: outputs.score.data[0],
      findings: outputs.findings && Object.fromEntries(observations.map((name, i) => [name, outputs.findings.data[i]])),
      unfamiliarity: outputs.unfamiliarity?.data[0],
    };
    return { ...draft, warnings: this.#warnings(seen, draft) };
  }

  #warnings(seen, { report, tokens, unfamiliarity }) {
    const { synthetic, training, views, max_length, prior_study, unfamiliarity_limit } = this.description;
    return [
      synthetic && "this model was trained on synthetic drawings: its text means nothing on a real image",
      training.stage !== "rl" && "this model has not had the RL stage, so the preference means nothing to it",
      ...seen.flatMap((view, i) => view.warnings.map((text) => (seen.length > 1 ? `image ${i + 1}: ${text}` : text))),
      seen.length < views && "the model takes two views and was given one, which it sees twice",
      unfamiliarity > unfamiliarity_limit &&
        "the image is unlike those that the model was trained on, so it may be no upright chest radiograph",
      !report && "the model wrote nothing",
      tokens.length === max_length && `the report hit the length limit of ${max_length} tokens and is cut off`,
      new RegExp(prior_study, "i").test(report) && "the report refers to a prior study, which the model never saw",
    ].filter(Boolean);
  }
}

/** The first `length` words that the model knows, padded with 0. XXXX is a mark of de-identification, and no word. */
function indicationIds(indication, vocabulary, length) {
  const words = (indication.toLowerCase().match(/[a-z0-9]+/g) ?? []).filter((word) => word !== "xxxx");
  const known = words.map((word) => vocabulary.indexOf(word) + 1).filter((id) => id > 0);
  return BigInt64Array.from({ length }, (_, i) => BigInt(known[i] ?? 0));
}

/** The report in two parts, if the model writes both. Without a separator all is findings. */
function sections(tokens, vocabulary, spelling) {
  const separator = vocabulary.indexOf("<impression>") + 1;
  if (!separator) return undefined;
  const end = tokens.includes(separator) ? tokens.indexOf(separator) : tokens.length;
  return { findings: tidy(tokens.slice(0, end), spelling), impression: tidy(tokens.slice(end), spelling) };
}

export function tidy(tokens, spelling) {
  const running = tokens.map((id) => spelling[id - 1]).join("").trimStart();
  return running.replace(/(?<=^|\. )\p{L}/gu, (letter) => letter.toUpperCase());
}

/** A PNG file as 8-bit RGBA, by pngjs's class `PNG`. 16 bits are scaled by the image's own range, as infer.py does. */
export async function decodePng(PNG, bytes) {
  const deep = bytes[24] === 16; // the header's bit depth
  const { width, height, data } = await new Promise((resolve, reject) => {
    new PNG({ skipRescale: deep }).parse(bytes, (error, image) =>
      error ? reject(new Error("the file is not a whole PNG image")) : resolve(image),
    );
  });
  if (!deep) return { width, height, data };
  const isAlpha = (i) => i % 4 === 3;
  const colours = data.filter((_, i) => !isAlpha(i));
  const low = colours.reduce((a, b) => Math.min(a, b));
  const span = colours.reduce((a, b) => Math.max(a, b)) - low;
  const scaled = new Uint8ClampedArray(data.length); // it rounds halves to even, as NumPy does
  data.forEach((value, i) => (scaled[i] = 255 * (isAlpha(i) ? value / 65535 : (value - low) / span)));
  return { width, height, data: scaled };
}
