"use strict";
const frames = [...document.querySelectorAll("main section")];
const tabs = [...document.querySelectorAll(".tab")];
const previous = document.getElementById("previous");
const next = document.getElementById("next");
const status = document.getElementById("pointed");
const invitation = status.textContent;
let current = 0;
let kept = null;

// Indices go up to 2**62, past what a Number holds exactly.
const boxes = new Map([...document.querySelectorAll("[data-box]")].map((cell) => [
  cell,
  cell.dataset.box === "()" ? [] : cell.dataset.box.split(",").map((range) => range.split(":").map(BigInt)),
]));

function meet(first, second) {
  return first.every(([start, stop], dim) => start < second[dim][1] && second[dim][0] < stop);
}

function mark(pointed) {
  for (const [cell, box] of boxes) {
    cell.classList.toggle("marked", pointed !== null && meet(boxes.get(pointed), box));
  }
  status.textContent = pointed === null ? invitation : pointed.querySelector("title").textContent;
}

function show(index) {
  current = Math.max(0, Math.min(index, frames.length - 1));
  frames.forEach((frame, place) => { frame.hidden = place !== current; });
  tabs.forEach((tab, place) => tab.setAttribute("aria-current", place === current));
  previous.disabled = current === 0;
  next.disabled = current === frames.length - 1;
}

const main = document.querySelector("main");
main.addEventListener("pointerover", (event) => mark(event.target.closest("[data-box]") ?? kept));
main.addEventListener("pointerleave", () => mark(kept));
main.addEventListener("click", (event) => {
  const cell = event.target.closest("[data-box]");
  kept = cell === kept ? null : cell;
  mark(cell);
});

if (frames.length > 1) {
  tabs.forEach((tab, place) => tab.addEventListener("click", () => show(place)));
  previous.addEventListener("click", () => show(current - 1));
  next.addEventListener("click", () => show(current + 1));
  document.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move && !(event.altKey || event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      show(current + move);
    }
  });
  show(0);
}
