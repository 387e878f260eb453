// Reads the images and runs the export in examples/model, off the page's thread. Each message gets one answer.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import "./node_modules/pngjs/browser.js";
import { decodePng, Model } from "../host.mjs";

let model, views;

async function read(name) {
  const failed = () => {
    throw new Error(`the export's ${name} did not arrive whole; check that the page's server still runs, and reload`);
  };
  const response = await fetch(new URL(`../model/${name}`, import.meta.url), { cache: "no-cache" }).catch(failed);
  if (!response.ok) throw new Error(`the export's ${name} is missing; serve this page with: make page MODEL=FOLDER`);
  return new Uint8Array(await response.arrayBuffer().catch(failed));
}

/** PNGs go through pngjs, because a canvas would drop the low half of 16 bits. */
async function decode(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  if (!bytes.length) throw new Error("the file is empty; copy or export it again");
  if (bytes[0] === 0x89) return decodePng(png.PNG, bytes);
  if (bytes[0] === 0xff && bytes[1] === 0xd8) return decodeJpeg(bytes);
  return drawn(file).catch(() => {
    throw new Error("this page reads PNG and JPEG images; use infer.py for DICOM and TIFF");
  });
}

/** A browser fills a cut JPEG with grey. It is cut if bytes that are added to its last scan show in the picture. */
async function decodeJpeg(bytes) {
  const isMarker = (code) => (byte, i) => byte === 0xff && bytes[i + 1] === code;
  const scan = bytes.findLastIndex(isMarker(0xda));
  const end = bytes.findIndex((byte, i) => i > scan && isMarker(0xd9)(byte, i));
  const ended = (...more) => drawn(new Blob([bytes.subarray(0, end < 0 ? undefined : end), Uint8Array.of(...more, 0xff, 0xd9)]));
  const filler = Array.from({ length: 254 }, (_, i) => i + 1);
  const [image, filled] = await Promise.all([ended(), ended(...filler)]).catch(() => []);
  if (!image?.data.every((value, i) => value === filled.data[i])) {
    throw new Error("the JPEG file is truncated or corrupt; copy or export it again");
  }
  return image;
}

async function drawn(blob) {
  const bitmap = await createImageBitmap(blob, { colorSpaceConversion: "none" });
  const context = new OffscreenCanvas(bitmap.width, bitmap.height).getContext("2d");
  context.drawImage(bitmap, 0, 0);
  return context.getImageData(0, 0, bitmap.width, bitmap.height);
}

const jobs = {
  async load() {
    model = await Model.load(ort, read);
    return { description: model.description, sample: new Blob([await read("test_input.png")]) };
  },
  async see(files) {
    views = await model.see(files, decode);
    return views[0].pixels;
  },
  draft: (...request) => model.draft(views, ...request),
};

onmessage = ({ data: [job, ...values] }) =>
  jobs[job](...values).then(
    (result) => postMessage({ result }),
    (error) => postMessage({ error: error.message ?? String(error), codes: error.codes }),
  );
