// The page's address, such as `#adapters?tenant=acme&name=support`. It holds what is shown and for which tenant, so a
// reload, a bookmark and the Back button keep both.
function currentAddress() {
  const [, page, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  const given = Object.fromEntries(new URLSearchParams(query));
  return { ...given, page, tenant: (user.admin && given.tenant) || "" };
}

function queryString(parameters) {
  const text = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

// The tenant stays the same unless `parameters` names one.
function addressOf(page, parameters = {}) {
  return `#${page}${queryString({ tenant: currentAddress().tenant, ...parameters })}`;
}
