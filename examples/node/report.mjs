// One call of report.onnx from JavaScript, on the export's own test input.
//
//   npm install --ignore-scripts && node report.mjs ../../model
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";

process.env.ORT_DISABLE_TELEMETRY = "1"; // before onnxruntime loads
const { InferenceSession, Tensor } = await import("onnxruntime-node");

const folder = process.argv[2] ?? "model";
const read = (name) => readFileSync(join(folder, name));
const { vocabulary, views, preprocessing } = JSON.parse(read("model.json"));
const expected = JSON.parse(read("test_expected.json"));

const session = await InferenceSession.create(join(folder, "report.onnx"));
const { tokens, score } = await session.run({
  pixels: new Tensor("uint8", new Uint8Array(read("test_pixels.bin")), [1, views, preprocessing.size, preprocessing.size]),
  preference: new Tensor("float32", expected.preference, [1, expected.preference.length]),
});

const ids = Array.from(tokens.data, Number).filter((id) => id !== 0); // 0 ends and pads a report
console.log(ids.map((id) => vocabulary[id - 1]).join(" "));

assert.deepEqual(ids, expected.tokens);
console.error(`score ${score.data[0].toFixed(3)}; the output matches test_expected.json`);
