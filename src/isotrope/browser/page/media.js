"use strict";
// Images with heat maps, and clips with a player. An example's levels are base-36 shares of its peak.

const sharesOf = ({ levels, peak }, largest) => [...levels].map((level) => ((parseInt(level, 36) / 35) * peak) / largest);
const caption = ({ peak, name, at }) => make("figcaption", {}, quiet(`${peak} at ${at}`), " ", visible(name));
const thumbnails = (names) => make("span", { className: "thumbnails" }, ...names.map((name) => make("img", { src: `media/${name}`, alt: "", loading: "lazy" })));

function heatMap(shares, width) {
  const canvas = make("canvas", { width, height: Math.ceil(shares.length / width) });
  const pen = canvas.getContext("2d");
  shares.forEach((share, i) => {
    pen.fillStyle = share ? shade(share) : "transparent";
    pen.fillRect(i % width, Math.floor(i / width), 1, 1);
  });
  return canvas;
}

function picture(example, largest) {
  const shares = sharesOf(example, largest);
  const image = make("img", { src: `media/${example.file}`, alt: example.name });
  const heat = shares.some(Boolean) ? [heatMap(shares, index.media.grid[1])] : [];
  return make("figure", { className: "picture", tabIndex: 0 }, make("div", {}, image, ...heat), caption(example));
}

function clip(example, largest) {
  const shares = sharesOf(example, largest);
  const seconds = (frame) => (example.first + frame) * index.media.frameSeconds;
  const [start, end] = [seconds(0), seconds(shares.length)];
  // The active span is the run of firing frames around the strongest.
  const strongest = shares.indexOf(Math.max(...shares));
  const from = shares.lastIndexOf(0, strongest) + 1;
  const to = [...shares, 0].indexOf(0, strongest);
  const audio = make("audio", { src: `media/${example.file}`, preload: "none" });
  const cursor = make("div", { className: "cursor" });
  let stopAt = end;
  const follow = () => {
    if (audio.currentTime >= stopAt) audio.pause();
    cursor.style.left = `${Math.min((100 * (audio.currentTime - start)) / (end - start), 100)}%`;
    if (!audio.paused) requestAnimationFrame(follow);
  };
  audio.onplaying = follow;
  const button = (text, first, last) => {
    const onclick = () => {
      for (const each of document.querySelectorAll("audio")) each.pause();
      [audio.currentTime, stopAt] = [Math.max(first, 0), last];
      audio.play().catch(() => {});
    };
    return make("button", { onclick }, text);
  };
  const span = `▶ Active ${((to - from) * index.media.frameSeconds).toFixed(2)} s`;
  const strip = make("div", { className: "strip" }, heatMap(shares, shares.length), cursor);
  // A span of a few frames is too short to hear by itself.
  const controls = make("div", {}, button("▶ Clip", start, end), button(span, seconds(from) - 0.1, seconds(to) + 0.1), strip, audio);
  return make("figure", { className: "clip" }, controls, caption(example));
}

function examples(list, largest) {
  const shown = list.map((each) => (index.media.grid ? picture : clip)(each, largest));
  return index.media.grid && shown.length ? [make("div", { className: "pictures" }, ...shown)] : shown;
}
