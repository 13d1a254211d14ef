"use strict";
// Corpus text reaches the page only as text nodes, through make().

const PAGE = 200;
const SHOWN_TOKENS = 5;
const [RATE, PEAK, FIRES_ON, PROMOTES, FILES] = [0, 1, 2, 3, 4];
// The list's whole state is in the address, so that Back and a reload restore it. `row` has the focus.
const FIRST_VIEW = { sae: 0, group: 0, query: "", column: "Latent", direction: 1, limit: PAGE, row: -1 };
let view = { ...FIRST_VIEW };
const files = new Map();
let index;
// Which latents the list shows. Only a diff has a choice.
let filters = [{ keeps: () => true }];

const byId = (id) => document.getElementById(id);
const visible = (text) => text.replace(/\r?\n/g, "↵").replace(/\t/g, "⇥").replace(/[\0-\x1f]/g, "·").replace(/ {4,}/g, (run) => `␣×${run.length}`);
const asToken = (text) => visible(text).replace(/^ +$/, (run) => "␣".repeat(run.length)).replace(/(.)\1{11,}/gu, (run, one) => `${one}×${[...run].length}`);
const percent = (rate) => (rate ? `${Number((100 * rate).toPrecision(2))}%` : "never");
const shade = (share) => `rgba(240, 130, 20, ${0.12 + 0.75 * share})`;
const folded = (text) => text.trim().toLowerCase() || text;
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const quiet = (text) => make("span", { className: "quiet" }, text);
const tokens = (words) => make("span", {}, ...words.map((word) => make("span", { className: "token" }, asToken(word))));
const link = (sae, latent) => make("a", { href: `#${sae}/${latent}` }, String(latent));

const firesOn = (row) => (index.media?.grid ? thumbnails(row[FILES]) : tokens(row[FIRES_ON].slice(0, SHOWN_TOKENS)));

function say(message) {
  Object.assign(byId("message"), { textContent: message, hidden: !message });
}

function addressOf(state) {
  const changed = Object.entries(state).filter(([name, value]) => value !== FIRST_VIEW[name]);
  return changed.length ? `#?${new URLSearchParams(changed)}` : "#";
}

function viewAt(hash) {
  const given = new URLSearchParams(hash.slice(2));
  const number = (name) => (/^-?\d+$/.test(given.get(name)) ? Number(given.get(name)) : FIRST_VIEW[name]);
  return {
    sae: index.saes[number("sae")] ? number("sae") : 0,
    group: filters[number("group")] ? number("group") : 0,
    query: given.get("query") ?? "",
    column: given.get("column") ?? FIRST_VIEW.column,
    direction: number("direction") < 0 ? -1 : 1,
    limit: Math.max(number("limit"), PAGE),
    row: number("row"),
  };
}

function remember(change) {
  Object.assign(view, change);
  history.replaceState(null, "", addressOf(view));
}

function changeView(change) {
  remember({ ...change, row: -1 });
  showIndex();
}

function columns() {
  const { latents, match, labels, groups } = index.saes[view.sae];
  const figure = ([name, values]) => [name, { key: (i) => values[i], cell: (i) => String(values[i]), first: -1 }];
  const words = (field) => ({ key: (i) => folded(latents[i][field][0] ?? ""), cell: (i) => tokens(latents[i][field].slice(0, SHOWN_TOKENS)) });
  const labelColumns = {
    "Model-written label": { key: (i) => labels[i]?.[0] ?? "", cell: (i) => make("span", { className: "label" }, labels[i]?.[0] ?? ""), first: -1 },
    "Its score": { key: (i) => labels[i]?.[1] ?? -1, cell: (i) => labels[i]?.[1]?.toFixed(2) ?? "", first: -1 },
  };
  return {
    Latent: { key: (i) => i, cell: (i) => link(view.sae, i) },
    ...(groups && { Kind: { key: (i) => groups.of[i], cell: (i) => groups.titles[groups.of[i]] } }),
    ...Object.fromEntries(Object.entries(groups?.figures ?? {}).map(figure)),
    "Firing rate": { key: (i) => latents[i][RATE], cell: (i) => percent(latents[i][RATE]), first: -1 },
    Largest: { key: (i) => latents[i][PEAK], cell: (i) => String(latents[i][PEAK]), first: -1 },
    ...(match && { "Match cosine": { key: (i) => match[i][1], cell: (i) => match[i][1].toFixed(2), first: -1 } }),
    ...(labels && labelColumns),
    "Fires on": { ...words(FIRES_ON), cell: (i) => firesOn(latents[i]) },
    ...(index.promotes && { Promotes: words(PROMOTES) }),
  };
}

// How well each latent matches: by its number, its strongest token, another whole word, or a part. 0 is not at all.
function matches(sae, query) {
  if (!query) return sae.latents.map(() => 1);
  sae.words ??= sae.latents.map((row, i) => [...row[FIRES_ON], ...row[PROMOTES], ...(sae.labels?.[i]?.[0].split(/[^\p{L}\p{N}]+/u) ?? [])].map(folded));
  return sae.words.map((words, i) => {
    if (String(i) === query) return 4;
    if (sae.latents[i][FIRES_ON].length && words[0] === query) return 3;
    if (words.includes(query)) return 2;
    return Number(words.some((word) => word.includes(query)) || folded(sae.labels?.[i]?.[0] ?? "").includes(query));
  });
}

function density({ latents }) {
  const bins = latents.filter((row) => row[RATE]).map((row) => Math.min(Math.floor(4 * Math.log10(row[RATE])), -1));
  const lowest = bins.reduce((a, b) => Math.min(a, b), -1);
  const counts = Array(-lowest).fill(0);
  for (const bin of bins) counts[bin - lowest] += 1;
  const edges = [...Array(1 - lowest).keys()].map((i) => percent(10 ** ((i + lowest) / 4)));
  const title = `Latents by firing rate; ${(latents.length - bins.length).toLocaleString("en")} never fired`;
  return [make("h3", {}, title), ...histogram({ counts, edges })];
}

function showIndex() {
  const sae = index.saes[view.sae];
  const table = columns();
  if (!Object.hasOwn(table, view.column)) view.column = FIRST_VIEW.column;
  const keys = sae.latents.map((_, i) => table[view.column].key(i));
  const quality = matches(sae, folded(view.query));
  const found = [...sae.latents.keys()].filter((i) => quality[i] && filters[view.group].keeps(i));
  found.sort((a, b) => quality[b] - quality[a] || view.direction * ((keys[a] > keys[b]) - (keys[a] < keys[b])));

  const heading = ([name, column], place) => {
    const sorted = view.column === name;
    const onclick = () => {
      changeView({ column: name, direction: sorted ? -view.direction : (column.first ?? 1) });
      document.querySelectorAll("th button")[place].focus();
    };
    const [arrow, ariaSort] = !sorted ? ["", "none"] : view.direction > 0 ? [" ↑", "ascending"] : [" ↓", "descending"];
    return make("th", { ariaSort }, make("button", { onclick }, name + arrow));
  };
  const row = (i) => make("tr", { id: `row-${i}` }, ...Object.values(table).map((column) => make("td", {}, column.cell(i))));
  document.querySelector("thead").replaceChildren(make("tr", {}, ...Object.entries(table).map(heading)));
  document.querySelector("tbody").replaceChildren(...found.slice(0, view.limit).map(row));
  byId("density").replaceChildren(...(sae.density ??= density(sae)));
  byId("sae").selectedIndex = view.sae;
  byId("group").selectedIndex = view.group;
  if (byId("search").value !== view.query) byId("search").value = view.query;
  byId("found").textContent = `${found.length.toLocaleString("en")} of ${sae.latents.length.toLocaleString("en")} latents`;
  byId("more").hidden = found.length <= view.limit;
}
async function detailsOf(sae, latent) {
  const key = `${sae}-${Math.floor(latent / index.perFile)}`;
  if (!files.has(key)) {
    await new Promise((onload, onerror) => document.head.append(make("script", { src: `data/${key}.js`, onload, onerror })));
  }
  return files.get(key)[latent % index.perFile];
}

function context([texts, values], peak) {
  const shaded = texts.map((text, i) => {
    if (!values[i]) return visible(text);
    const span = make("span", { title: String(values[i]) }, visible(text));
    span.style.background = shade(values[i] / peak);
    return span;
  });
  return make("div", { className: "context" }, quiet(String(Math.max(...values))), make("span", { className: "text" }, ...shaded));
}

function histogram({ counts, edges }) {
  const bars = counts.map((count, i) => {
    const bar = make("div", { title: `${edges[i]} to ${edges[i + 1]}: ${count}` });
    bar.style.height = count ? `${Math.max((100 * count) / Math.max(...counts), 2)}%` : "0";
    return bar;
  });
  const labels = [edges[0], "logarithmic", edges.at(-1)].map((label) => quiet(String(label)));
  return [make("div", { className: "histogram" }, ...bars), make("div", { className: "axis" }, ...labels)];
}

async function panel(sae, latent, remark) {
  const { name, latents, labels, judge } = index.saes[sae];
  const details = await detailsOf(sae, latent);
  const part = (title, children) => (children.length ? [make("h3", {}, title), ...children] : []);
  const contexts = (list) => (index.media ? examples(list, latents[latent][PEAK]) : list.map((each) => context(each, latents[latent][PEAK])));
  const kind = !index.media ? "contexts" : index.media.grid ? "images" : "clips";
  const neighbour = ([other, cosine]) =>
    make("div", { className: "neighbour" }, link(sae, other), quiet(cosine.toFixed(2)), firesOn(latents[other]));
  const rate = latents[latent][RATE];
  const label = ([text, score]) => [
    make("div", { className: "label" }, text),
    quiet(`Detection score ${score?.toFixed(2) ?? "unknown"}; always answering "none" scores ${index.baseline.toFixed(2)}.`),
  ];
  return make(
    "article",
    {},
    make("h2", { tabIndex: -1 }, `${name}: latent `, link(sae, latent)),
    quiet(`${rate ? `Fires on ${percent(rate)} of tokens` : "Never fired on this data"}. ${remark}`),
    ...part(`Label, written by the model ${judge}`, labels?.[latent] ? label(labels[latent]) : []),
    ...part("Activations", rate ? histogram(details) : []),
    ...part("Promotes", details.promotes.length ? [tokens(details.promotes)] : []),
    ...part("Suppresses", details.suppresses.length ? [tokens(details.suppresses)] : []),
    ...part(`Top ${kind}`, contexts(details.top)),
    ...part(`Sampled ${kind}`, contexts(details.sampled)),
    ...part("Nearest latents, by decoder cosine", details.nearest.map(neighbour)),
  );
}

function standing({ groups }, latent) {
  if (!groups) return "";
  const figures = Object.entries(groups.figures).map(([name, values]) => `${name} ${values[latent]}`);
  return `${groups.titles[groups.of[latent]]}: ${figures.join(", ")}.`;
}

async function panels(sae, latent) {
  const shown = [await panel(sae, latent, standing(index.saes[sae], latent))];
  const [other, cosine] = index.saes[sae].match?.[latent] ?? [];
  if (other === undefined) return shown;
  const [back] = index.saes[1 - sae].match[other];
  const mutual = back === latent ? "The match is mutual." : `The match is not mutual: this one's own best is latent ${back}.`;
  return [...shown, await panel(1 - sae, other, `The best match, with decoder cosine ${cosine.toFixed(2)}. ${mutual}`)];
}

async function route() {
  const hash = location.hash;
  const [sae, latent] = (/^#(\d+)\/(\d+)$/.exec(hash) ?? []).slice(1).map(Number);
  let shown = null;
  let problem = "";
  if (sae === undefined) {
    if (/^(#(\?.*)?)?$/.test(hash)) view = viewAt(hash);
    else problem = `There is no page ${hash}.`;
  } else if (!index.saes[sae]) {
    problem = `There is no SAE ${sae}; the last is ${index.saes.length - 1}.`;
  } else if (!index.saes[sae].latents[latent]) {
    problem = `There is no latent ${latent}; the last is ${index.saes[sae].latents.length - 1}.`;
  } else {
    shown = await panels(sae, latent).catch(() => null);
    if (hash !== location.hash) return;
    if (!shown) problem = `The data of latent ${latent} is missing or damaged. Keep the whole folder together.`;
  }
  say(problem);
  byId("index").hidden = Boolean(shown);
  Object.assign(byId("detail"), { hidden: !shown, className: sae ? "second" : "" }).replaceChildren(...(shown ?? []));
  byId("home").href = shown || problem ? addressOf(view) : "#";
  if (shown) {
    scrollTo(0, 0);
    document.querySelector("h2").focus();
    return;
  }
  showIndex();
  const row = problem ? null : byId(`row-${view.row}`);
  row?.querySelector("a").focus();
  row?.scrollIntoView({ block: "center" });
}

function onKey(event) {
  const inList = !byId("index").hidden;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape" && !inList) location.hash = addressOf(view);
  if (event.key === "/" && inList && event.target !== byId("search")) {
    event.preventDefault();
    byId("search").focus();
  }
  if (/^Arrow(Up|Down)$/.test(event.key) && inList && event.target.tagName !== "SELECT") {
    const row = event.target.closest("tbody tr");
    const first = event.target === byId("search") ? document.querySelector("tbody tr") : null;
    const next = event.key === "ArrowUp" ? row?.previousElementSibling : (row?.nextElementSibling ?? first);
    if (next) event.preventDefault();
    next?.querySelector("a").focus();
  }
}
function receiveLatents({ key, latents }) {
  files.set(key, latents);
}

function offerGroups({ titles, listed, of }) {
  filters = [
    { title: "Latents that differ", keeps: (i) => of[i] < listed },
    ...titles.map((title, group) => ({ title, keeps: (i) => of[i] === group })),
    { title: "All", keeps: () => true },
  ];
  const option = ({ title, keeps }) => make("option", {}, `${title} (${of.filter((_, i) => keeps(i)).length.toLocaleString("en")})`);
  byId("group").append(...filters.map(option));
  byId("group").onchange = () => changeView({ group: byId("group").selectedIndex, limit: PAGE });
  [byId("group").hidden, byId("sae").hidden] = [false, true];
  view = { ...Object.assign(FIRST_VIEW, { column: "Weight", direction: -1 }) };
}

function receiveIndex(received) {
  index = received;
  if (index.saes[0].groups) offerGroups(index.saes[0].groups);
  history.scrollRestoration = "manual";
  byId("about").textContent = `${index.place}; ${index.tokens.toLocaleString("en")} tokens`;
  byId("sae").append(...index.saes.map((sae) => make("option", {}, sae.name)));
  byId("sae").onchange = () => changeView({ sae: byId("sae").selectedIndex, limit: PAGE });
  byId("search").oninput = () => changeView({ query: byId("search").value, limit: PAGE });
  byId("more").onclick = () => {
    changeView({ limit: view.limit + PAGE });
    document.querySelectorAll("tbody a")[view.limit - PAGE].focus();
  };
  // Before the link is followed, so that it goes into the list's own entry of the history.
  document.querySelector("tbody").onclick = ({ target }) => target.closest("a") && remember({ row: Number(target.textContent) });
  addEventListener("keydown", onKey);
  addEventListener("hashchange", route);
  route();
}
