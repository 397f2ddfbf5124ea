// At /prefix, the page's relative addresses lead outside the prefix. At /prefix/, they lead into it.
if (!location.pathname.endsWith("/")) {
  const address = new URL(location);
  address.pathname += "/";
  location.replace(address);
}
