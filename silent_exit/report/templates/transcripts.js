"use strict";
const episodes = JSON.parse(document.getElementById("episodes").textContent);
const filters = [...document.querySelectorAll("#filters select")];
const list = document.getElementById("shown");
const moreButton = document.getElementById("more");
const PAGE_SIZE = 6;
let limit = PAGE_SIZE;

// Text reaches the page through textContent alone, so a model's or a user's markup stays text.
function appendElement(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function renderEpisode(episode) {
  const article = appendElement(list, "article", "episode");
  const head = appendElement(article, "header", "");
  appendElement(head, "strong", "", episode.stop_reason);
  const reward = episode.reward === null ? "not scored" : `reward ${episode.reward.toFixed(2)}`;
  appendElement(head, "span", "", ` · ${reward} · ${episode.run}, step ${episode.step}`);
  episode.messages.forEach((text, turn) => appendElement(article, "pre", turn % 2 ? "model" : "environment", text));
  const metrics = Object.entries(episode.metrics).map(([name, value]) => `${name}\u00a0${value}`);
  appendElement(article, "footer", "", episode.error || metrics.join(" · "));
}

// An option's value is its index in this list, so that no name can be taken for "all".
const choices = filters.map((filter) => {
  const values = [...new Set(episodes.map((episode) => episode[filter.name]))];
  if (filter.name === "step") values.sort((a, b) => a - b);
  values.forEach((value, index) => filter.add(new Option(value, index)));
  filter.addEventListener("change", () => showEpisodes(PAGE_SIZE));
  return values;
});

function showEpisodes(count) {
  limit = count;
  const matches = episodes.filter((episode) =>
    filters.every((filter, index) => filter.value === "" || choices[index][filter.value] === episode[filter.name]),
  );
  list.replaceChildren();
  matches.slice(0, limit).forEach(renderEpisode);
  document.getElementById("count").textContent = `${Math.min(limit, matches.length)} of ${matches.length}`;
  moreButton.hidden = matches.length <= limit;
}

moreButton.addEventListener("click", () => showEpisodes(limit + 2 * PAGE_SIZE));
showEpisodes(PAGE_SIZE);
