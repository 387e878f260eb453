// An exported model in JavaScript, for Node and for the browser. docs/export.md is the contract that it follows.

export const NOTICE = "Unverified draft for a radiologist, never a diagnosis. Research software, not a medical device.";

const OLDER = { far: 1.5, urgent: {} }; // for an export that lacks these fields
const UNDECIDED = 1, POSSIBLE = 2; // among the `calls`
const UNSOUND = ["colour", "few-pixels", "low-contrast", "polarity", "foreign-image"]; // these refuse a study

export class Model {
  /** `ort` is onnxruntime-node or onnxruntime-web, and `read(name)` gives the bytes of a file of the export. */
  static async load(ort, read) {
    if (!globalThis.crypto?.subtle) throw new Error("checking the export needs Node 20, or a page on HTTPS or localhost");
    const checksums = new TextDecoder().decode(await read("SHA256SUMS"));
    const checked = async (name, remedy = "it is half copied or altered; copy it again") => {
      const bytes = await read(name);
      if (checksums.includes(`${await sha256(bytes)}  ${name}`)) return bytes;
      throw new Error(`the export's ${name} does not match its checksum: ${remedy}`);
    };
    const open = async (name) =>
      ort.InferenceSession.create(await checked(name)).catch((cause) => {
        throw new Error(`onnxruntime cannot open ${name}: it is too old, incomplete or short of memory`, { cause });
      });

    const description = { ...OLDER, ...JSON.parse(new TextDecoder().decode(await checked("model.json"))) };
    if (description.format > 4) throw new Error(`the export has format ${description.format}, and this host reads 4`);
    if (!description.spelling) throw new Error("this old export has no preprocess.onnx; export the model again");
    if (description.sentences) {
      await checked("phrasebook.txt", "the model still writes what was struck from it; export it again with --phrasebook");
    }
    const preprocess = await open("preprocess.onnx"), report = await open("report.onnx");
    return Object.assign(new Model(), { ort, description, preprocess, report });
  }

  /** A study's views as the model sees them, frontal first. `decode(file)` gives an RGBA image, such as an ImageData. */
  async see(files, decode) {
    const { views } = this.description, seen = [];
    if (files.length > views) throw new Error(`${files.length} images were given, but the model takes ${views} per study`);
    for (const file of files) seen.push(await this.#view(await decode(file)));
    return seen;
  }

  /** One view, with any EXIF orientation. */
  async #view({ width, height, data, orientation = 1 }) {
    if (Math.min(width, height) < Math.max(8, width / 10, height / 10)) {
      throw new Error(`an image of ${width} x ${height} pixels is too small or too narrow to be a radiograph`);
    }
    const grey = new Uint8Array(width * height);
    const onBlack = (pixel, channel) => Math.round((data[pixel + channel] * data[pixel + 3]) / 255);
    let coloured = 0;
    for (let i = 0; i < grey.length; i++) {
      const red = onBlack(4 * i, 0), green = onBlack(4 * i, 1), blue = onBlack(4 * i, 2);
      grey[i] = (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16;
      if (Math.max(red, green, blue) - Math.min(red, green, blue) > 20) coloured++;
    }
    const image = new this.ort.Tensor("uint8", ...upright(grey, width, height, orientation));
    const { pixels } = await this.preprocess.run({ image });
    const sorted = pixels.data.slice().sort();
    const level = (share) => sorted[Math.round(share * (sorted.length - 1))];
    if (level(1) - level(0) <= 2) throw new Error("the image is blank");

    const warnings = present({
      colour: coloured > grey.length / 10 && "the image is in colour, so it may be a photograph and not a radiograph",
      "few-pixels":
        2 * Math.max(width, height) < this.description.preprocessing.size &&
        `the image has only ${image.dims[1]} x ${image.dims[0]} pixels, far fewer than the model takes`,
      "low-contrast":
        level(0.99) - level(0.01) < 40 && "the image has hardly any contrast: it is nearly all black, white or grey",
      polarity:
        isNegative(pixels.data, pixels.dims[0]) &&
        "the image looks like a negative, with a dark spine between bright lungs",
    });
    return { pixels: pixels.data, warnings };
  }

  /**
   * The report on one study: its views from `see`, a weight for each objective, and its indication.
   * An error that refuses the study has the `codes` which `allow` would need.
   */
  async draft(seen, weights, indication = "", allow = []) {
    const { views, objectives, preprocessing, vocabulary, spelling, observations, urgent, synthetic } = this.description;
    const length = this.description.indication;
    if (indication && !length) throw new Error("this model reads no indication; leave it out");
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
    const byName = (values) => values && Object.fromEntries(observations.map((name, i) => [name, values[i]]));
    const called = (test) => outputs.calls && observations.filter((_, i) => test(Number(outputs.calls.data[i])));
    const findings = byName(outputs.findings?.data);
    const draft = {
      report: tidy(tokens, spelling),
      sections: sections(tokens, vocabulary, spelling),
      preference: Object.fromEntries(objectives.map((name, i) => [name, weights[i] / total])),
      tokens,
      score: outputs.score.data[0],
      findings,
      stated: called((call) => call >= POSSIBLE),
      possible: called((call) => call === POSSIBLE),
      undecided: called((call) => call === UNDECIDED),
      urgent: Object.keys(urgent).filter((name) => findings[name] >= urgent[name]),
      unfamiliarity: outputs.unfamiliarity?.data[0],
      maps: byName(outputs.maps && rows(outputs.maps.data, observations.length)),
    };
    const warnings = this.#warnings(seen, indication, draft);
    const allowed = synthetic ? [...allow, "foreign-image"] : allow; // as every real image is to a model of drawings
    const faults = warnings.filter(([code]) => UNSOUND.includes(code) && !allowed.includes(code));
    if (faults.length) {
      const error = new Error(`refused: ${faults.map(([code, text]) => `${text} [${code}]`).join(" and ")}`);
      throw Object.assign(error, { codes: [...new Set(faults.map(([code]) => code))].sort() });
    }
    return { ...draft, warnings: warnings.map(([, text]) => text), warning_codes: warnings.map(([code]) => code) };
  }

  #warnings(seen, indication, { report, tokens, unfamiliarity }) {
    const { synthetic, training, views, vocabulary, max_length, prior_study, unfamiliarity_limit, far } = this.description;
    const warnings = present({
      "synthetic-model": synthetic && "this model was trained on synthetic drawings: its text means nothing on a real image",
      "unsteered-model":
        training.stage !== "rl" &&
        "this model has not had the RL stage, so it has not learned to follow the preference, " +
          "though that may still change which findings it names",
      "missing-view": seen.length < views && "the model takes two views and was given one, which it sees twice",
      "unfamiliar-image":
        unfamiliarity > unfamiliarity_limit &&
        "the image is unlike those that the model was trained on, so it may be no upright chest radiograph",
      "foreign-image":
        unfamiliarity > far * unfamiliarity_limit && "the image is far outside those that the model was trained on",
      "unknown-indication":
        indication &&
        !indicationIds(indication, vocabulary, 1)[0] &&
        "the model knows no word of the indication, so it wrote as if there were none",
      "empty-report": !report && "the model wrote nothing",
      "cut-off": tokens.length === max_length && `the report hit the length limit of ${max_length} tokens and is cut off`,
      "prior-study":
        new RegExp(prior_study, "i").test(report) && "the report refers to a prior study, which the model never saw",
    });
    const which = (i) => (seen.length > 1 ? `image ${i + 1}: ` : "");
    return [...seen.flatMap((view, i) => view.warnings.map(([code, text]) => [code, which(i) + text])), ...warnings];
  }
}

async function sha256(bytes) {
  const hash = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(hash, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** The warnings that hold, as pairs of code and text. */
const present = (texts) => Object.entries(texts).filter(([, text]) => text);

/** A draft's lines that stand before its text and after it, or nothing. */
export function headlines({ urgent, undecided }) {
  return {
    urgent: urgent.length ? `URGENT: read this study first, for ${urgent.join(", ")}` : "",
    undecided: undecided?.length ? `UNDECIDED: ${undecided.join(", ")}` : "",
  };
}

/** `values` in `count` equal parts. */
function rows(values, count) {
  const length = values.length / count;
  return Array.from({ length: count }, (_, i) => Array.from(values.subarray(i * length, (i + 1) * length)));
}

/** A grey image as its EXIF orientation shows it, and its height and width then. */
function upright(grey, width, height, orientation) {
  const transposed = orientation >= 5 && orientation <= 8;
  const lastColumnFirst = [2, 3, 7, 8].includes(orientation), lastRowFirst = [3, 4, 6, 7].includes(orientation);
  const turned = new Uint8Array(grey.length);
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      const column = lastColumnFirst ? width - 1 - x : x, row = lastRowFirst ? height - 1 - y : y;
      turned[transposed ? column * height + row : row * width + column] = grey[y * width + x];
    }
  }
  return [turned, transposed ? [width, height] : [height, width]];
}

/** Whether the middle quarter, from neck to abdomen, is clearly darker than the upper chest on both sides of it. */
function isNegative(pixels, size) {
  const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
  const start = (3 * size) >> 3, stop = (5 * size) >> 3, level = mean(pixels);
  const inMiddle = (_, i) => i % size >= start && i % size < stop;
  const beside = pixels.filter((value, i) => i < stop * size && !inMiddle(value, i));
  return mean(beside) - mean(pixels.filter(inMiddle)) > Math.sqrt(mean([...pixels].map((x) => (x - level) ** 2))) / 4;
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

/** A PNG file for `see`, by pngjs's class `PNG`. */
export function decodePng(PNG, bytes) {
  const deep = bytes[24] === 16; // the header's bit depth
  const Buffer = new PNG({ width: 1, height: 1 }).data.constructor; // a browser has none but the one in pngjs
  const whole = Buffer.from(bytes), file = whole.subarray(0, whole.lastIndexOf("IEND") + 8); // some writers pad it
  try {
    const image = PNG.sync.read(file, { skipRescale: deep }); // the other reader waits for ever for missing rows
    const data = deep ? stretched(image) : image.data;
    return { width: image.width, height: image.height, data, orientation: orientationOf(file) };
  } catch {
    throw new Error("the file is not a whole PNG image");
  }
}

/** 16-bit RGBA as 8 bits on black, each by the image's own range, as infer.py has it. */
function stretched({ data, transColor: key }) {
  let low = 65535, high = 0, opaque = 0;
  for (let i = 0; i < data.length; i += 4) {
    // pngjs blanks the pixels of the transparent colour. That colour counts, and in a grey image it stays.
    if (key && !data[i + 3]) data.set(key.length === 1 ? [key[0], key[0], key[0], 65535] : key, i);
    low = Math.min(low, data[i], data[i + 1], data[i + 2]);
    high = Math.max(high, data[i], data[i + 1], data[i + 2]);
    opaque = Math.max(opaque, data[i + 3]);
  }
  const scaled = new Uint8ClampedArray(data.length); // it rounds halves to even, as NumPy does
  for (let i = 0; i < data.length; i++) {
    scaled[i] = i % 4 === 3 ? 255 : 255 * ((data[i] - low) / (high - low)) * (data[i | 3] / opaque);
  }
  return scaled;
}

/** The orientation in a PNG's EXIF chunk, which is a TIFF directory. */
function orientationOf(file) {
  for (let at = 8; at < file.length; at += 12 + file.readUInt32BE(at)) {
    if (file.toString("latin1", at + 4, at + 8) !== "eXIf") continue;
    const tiff = new DataView(file.buffer, file.byteOffset + at + 8, file.readUInt32BE(at));
    const little = tiff.getUint8(0) === 0x49, directory = tiff.getUint32(4, little);
    for (let i = 0, entry = directory + 2; i < tiff.getUint16(directory, little); i++, entry += 12) {
      if (tiff.getUint16(entry, little) === 0x112) return tiff.getUint16(entry + 8, little);
    }
  }
  return 1;
}
