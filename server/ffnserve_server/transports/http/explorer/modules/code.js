// The call on show, as code to copy. The key is left out, so that the code can be shared.
import { transformAddress } from "./api.js";

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const json = JSON.stringify;

export function asCurl(call, needsKey) {
  const key = needsKey ? ' -H "Authorization: Bearer $FFNSERVE_API_KEY"' : "";
  return [
    `curl ${shellWord(new URL(transformAddress(call), location).href)} \\`,
    `  -H 'Content-Type: application/json'${key} --data-binary @- <<'END'`,
    json({ embeddings: call.sent }),
    "END",
  ].join("\n");
}

export function asPython({ model, layer, part, silenced, sent }) {
  const edit = silenced.length ? `, edit={${silenced.map((index) => `${index}: 0`).join(", ")}}` : "";
  return [
    "from ffnserve import Client",
    `client = Client(${json(new URL(".", location).href)})`,
    `x = ${json(sent)}`,
    `print(client.transform(${json(model.name)}, x, layer=${json(layer.name)}, part=${json(part)}${edit}))`,
  ].join("\n");
}
