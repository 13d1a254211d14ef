"use strict";
// Corpus text reaches the page only as text nodes, through make().

const PAGE = 200;
const [RATE, PEAK, FIRES_ON, PROMOTES] = [0, 1, 2, 3];
const view = { sae: 0, column: "Latent", direction: 1, limit: PAGE };
const files = new Map();
let index;

const byId = (id) => document.getElementById(id);
const visible = (text) => text.replace(/\r?\n/g, "↵").replace(/\t/g, "⇥");
const percent = (rate) => (rate ? `${Number((100 * rate).toPrecision(2))}%` : "never");

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const quiet = (text) => make("span", { className: "quiet" }, text);
const tokens = (words) => make("span", {}, ...words.map((word) => make("span", { className: "token" }, visible(word))));
const link = (sae, latent) => make("a", { href: `#${sae}/${latent}` }, String(latent));

function columns() {
  const { latents, match } = index.saes[view.sae];
  const words = (field) => ({ key: (i) => (latents[i][field][0] ?? "").trim().toLowerCase(), cell: (i) => tokens(latents[i][field]) });
  return {
    Latent: { key: (i) => i, cell: (i) => link(view.sae, i) },
    "Firing rate": { key: (i) => latents[i][RATE], cell: (i) => percent(latents[i][RATE]), first: -1 },
    Largest: { key: (i) => latents[i][PEAK], cell: (i) => String(latents[i][PEAK]), first: -1 },
    ...(match && { "Match cosine": { key: (i) => match[i][1], cell: (i) => match[i][1].toFixed(2), first: -1 } }),
    "Fires on": words(FIRES_ON),
    Promotes: words(PROMOTES),
  };
}

function showIndex() {
  const sae = index.saes[view.sae];
  const query = byId("search").value.trim().toLowerCase();
  sae.words ??= sae.latents.map((row) => [...row[FIRES_ON], ...row[PROMOTES]].join("\n").toLowerCase());
  const table = columns();
  const keys = sae.latents.map((_, i) => table[view.column].key(i));
  const exact = (i) => Number(String(i) === query);
  const found = [...sae.latents.keys()].filter((i) => exact(i) || sae.words[i].includes(query));
  found.sort((a, b) => exact(b) - exact(a) || view.direction * ((keys[a] > keys[b]) - (keys[a] < keys[b])));

  const heading = ([name, column]) => {
    const onclick = () => {
      view.direction = view.column === name ? -view.direction : (column.first ?? 1);
      view.column = name;
      showIndex();
    };
    const arrow = view.column !== name ? "" : view.direction > 0 ? " ↑" : " ↓";
    return make("th", {}, make("button", { onclick }, name + arrow));
  };
  const row = (i) => make("tr", {}, ...Object.values(table).map((column) => make("td", {}, column.cell(i))));
  document.querySelector("thead").replaceChildren(make("tr", {}, ...Object.entries(table).map(heading)));
  document.querySelector("tbody").replaceChildren(...found.slice(0, view.limit).map(row));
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
    span.style.background = `rgba(240, 130, 20, ${0.12 + (0.75 * values[i]) / peak})`;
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
  const { name, latents } = index.saes[sae];
  const details = await detailsOf(sae, latent);
  const part = (title, children) => (children.length ? [make("h3", {}, title), ...children] : []);
  const contexts = (list) => list.map((each) => context(each, latents[latent][PEAK]));
  const neighbour = ([other, cosine]) =>
    make("div", { className: "neighbour" }, link(sae, other), quiet(cosine.toFixed(2)), tokens(latents[other][FIRES_ON]));
  const rate = latents[latent][RATE];
  return make(
    "article",
    {},
    make("h2", {}, `${name}: latent `, link(sae, latent)),
    quiet(`${rate ? `Fires on ${percent(rate)} of tokens` : "Never fired on this text"}. ${remark}`),
    ...part("Activations", rate ? histogram(details) : []),
    ...part("Promotes", details.promotes.length ? [tokens(details.promotes)] : []),
    ...part("Top contexts", contexts(details.top)),
    ...part("Sampled contexts", contexts(details.sampled)),
    ...part("Nearest latents, by decoder cosine", details.nearest.map(neighbour)),
  );
}

async function route() {
  const hash = location.hash;
  const [sae, latent] = (/^#(\d+)\/(\d+)$/.exec(hash) ?? []).slice(1).map(Number);
  const chosen = Boolean(index.saes[sae]?.latents[latent]);
  if (chosen) {
    const panels = [await panel(sae, latent, "")];
    const match = index.saes[sae].match?.[latent];
    if (match) panels.push(await panel(1 - sae, match[0], `The best match, with decoder cosine ${match[1].toFixed(2)}.`));
    if (hash !== location.hash) return;
    // Each SAE keeps its side.
    byId("detail").replaceChildren(...(sae ? panels.reverse() : panels));
    scrollTo(0, 0);
  }
  byId("index").hidden = chosen;
  byId("detail").hidden = !chosen;
}

function receiveLatents({ key, latents }) {
  files.set(key, latents);
}

function receiveIndex(received) {
  index = received;
  const refresh = (change) => () => {
    Object.assign(view, change());
    showIndex();
  };
  byId("about").textContent = `${index.place}; ${index.tokens.toLocaleString("en")} tokens`;
  byId("sae").append(...index.saes.map((sae) => make("option", {}, sae.name)));
  byId("sae").onchange = refresh(() => ({ sae: byId("sae").selectedIndex, limit: PAGE }));
  byId("search").oninput = refresh(() => ({ limit: PAGE }));
  byId("more").onclick = refresh(() => ({ limit: view.limit + PAGE }));
  addEventListener("hashchange", route);
  showIndex();
  route();
}
