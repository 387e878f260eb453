// Sends a JSON list of reports to Medplum's in-memory FHIR server, signs them, sends them again, and prints what it holds.
const { readFileSync } = require("node:fs");
globalThis.WebSocket ??= class {}; // Medplum asks for one as it loads, and Node 20 has none
const core = require("@medplum/core");
const { readJson } = require("@medplum/definitions");
const { FhirRouter, MemoryRepository, makeSimpleRequest } = require("@medplum/fhir-router");

core.indexStructureDefinitionBundle(readJson("fhir/r4/profiles-types.json"));
core.indexStructureDefinitionBundle(readJson("fhir/r4/profiles-resources.json"));
core.indexSearchParameterBundle(readJson("fhir/r4/search-parameters.json"));
const [router, repository] = [new FhirRouter(), new MemoryRepository()];

async function request(method, path, body, headers) {
  const [outcome, resource] = await router.handleRequest({ ...makeSimpleRequest(method, path, body), headers }, repository);
  if (!core.isOk(outcome)) throw new Error(JSON.stringify(outcome));
  return resource;
}

const search = async (query) => ((await request("GET", `DiagnosticReport?${query}`)).entry ?? []).map((one) => one.resource);
const named = ({ system, value }) => `identifier=${system}|${value}`;
const send = (report) => request("POST", "DiagnosticReport", report, { "if-none-exist": named(report.identifier[0]) });

async function main() {
  const reports = JSON.parse(readFileSync(process.argv[2]));
  for (const report of reports) {
    core.validateResource(report);
    const stored = await send(report);
    await request("PUT", `DiagnosticReport/${stored.id}`, { ...stored, status: "final" });
    await send(report);
  }
  const older = await Promise.all(reports.flatMap((one) => one.extension ?? []).map((one) => search(named(one.valueReference.identifier))));
  console.log(JSON.stringify({ all: await search("_sort=issued"), older: older.flat(), urgent: await search("category=UR") }));
}

main();
