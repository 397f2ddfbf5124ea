// Swagger UI, for /docs. A server with an API key gives its examples only to a caller who has the key.
// So Authorize starts the page again, on a document that is fetched with the key. The key is never stored.
import { asHeader } from "./modules/api.js";
import { byId, element } from "./modules/dom.js";

function start(key) {
  const authorize = (original) => (schemes) => {
    const given = schemes.key.value ?? "";
    return given === key ? original(schemes) : start(given);
  };
  const domNode = element("div");
  document.body.replaceChildren(domNode);
  const ui = SwaggerUIBundle({
    domNode,
    url: byId("openapi").href,
    deepLinking: true,
    showCommonExtensions: true,
    plugins: [() => ({ statePlugins: { auth: { wrapActions: { authorize } } } })],
    requestInterceptor(request) {
      if (key && (request.loadSpec || request.headers.Authorization)) {
        request.headers.Authorization = `Bearer ${asHeader(key)}`;
      }
      return request;
    },
    onComplete: () => key && ui.preauthorizeApiKey("key", key),
  });
}

start("");
