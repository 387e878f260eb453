// From a study's PNG files to its report, as infer.py writes it. Without a file, the export's own test case is run.
//
//   npm install --ignore-scripts
//   node report.mjs ../../model frontal.png [lateral.png] [--pref 0.5,0.5]... [--indication TEXT] [--allow CODE]... [--json]
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { parseArgs } from "node:util";
import { PNG } from "pngjs";
import { decodePng, headlines, Model, NOTICE } from "../host.mjs";

process.env.ORT_DISABLE_TELEMETRY = "1"; // before onnxruntime loads
const ort = await import("onnxruntime-node");

function text(draft, showsPreference) {
  const { report, sections, preference, warnings, warning_codes } = draft, { urgent, undecided } = headlines(draft);
  const weights = Object.entries(preference).map(([name, weight]) => `${name}=${Number(weight.toPrecision(3))}`);
  const body = sections ? `FINDINGS: ${sections.findings}\nIMPRESSION: ${sections.impression}` : report;
  const caveat = warnings[warning_codes.indexOf("synthetic-model")];
  const lines = [urgent, showsPreference ? `[${weights.join(", ")}] ${body}` : body, undecided, caveat && `warning: ${caveat}`];
  return lines.filter(Boolean).join("\n");
}

async function main() {
  const several = { type: "string", multiple: true };
  const options = { pref: several, allow: several, indication: { type: "string" }, json: { type: "boolean" } };
  const { values, positionals } = parseArgs({ options, allowPositionals: true });
  const [folder = "model", ...files] = positionals;
  const model = await Model.load(ort, (name) => readFile(join(folder, name)));
  const see = (files) => model.see(files, async (file) => decodePng(PNG, await readFile(file)));
  console.error(NOTICE);

  if (files.length === 0) {
    const expected = JSON.parse(await readFile(join(folder, "test_expected.json")));
    const views = await see([join(folder, "test_input.png")]);
    const { report } = await model.draft(views, expected.preference, expected.indication, ["foreign-image"]);
    console.log(report);
    if (report !== expected.report) throw new Error(`test_expected.json has another report: ${expected.report}`);
    console.error("the output matches test_expected.json");
    return;
  }

  const views = await see(files);
  const preferences = values.pref?.map((pref) => pref.split(",").map(Number));
  for (const weights of preferences ?? [model.description.objectives.map(() => 1)]) {
    const draft = await model.draft(views, weights, values.indication, values.allow);
    for (const warning of draft.warnings) console.error(`warning: ${warning}`);
    console.log(values.json ? JSON.stringify(draft) : text(draft, preferences?.length > 1));
  }
}

await main().catch((error) => {
  const remedy = error.codes ? `; to draft it as it is, give --allow ${error.codes.join(" --allow ")}` : "";
  console.error(`error: ${error.message}${remedy}`);
  process.exitCode = 1;
});
