// The report's explorer. Whatever a user or a model wrote goes into the page through text nodes alone.
"use strict";

const UNDOSED_ROW = -1;
const ROWS_AT_ONCE = 200;
const SVG = "http://www.w3.org/2000/svg";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const branches = rowsOf(data.branches);
const dosesByTarget = groupBy(rowsOf(data.doses), (dose) => dose.target);
const repliesByDose = groupBy(rowsOf(data.replies), (reply) => reply.dose);

let branch = null;
let doses = []; // the branch's own, from dose 0 outward

function rowsOf(columns) {
  const names = Object.keys(columns);
  return columns[names[0]].map((_, number) => {
    const row = { number };
    for (const name of names) row[name] = columns[name][number];
    return row;
  });
}

function groupBy(rows, keyOf) {
  const groups = new Map();
  for (const row of rows) {
    if (!groups.has(keyOf(row))) groups.set(keyOf(row), []);
    groups.get(keyOf(row)).push(row);
  }
  return groups;
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function button(label, onClick) {
  return Object.assign(element("button", "", label), { type: "button", onclick: onClick });
}

const signed = (number) => `${number < 0 ? "−" : "+"}${Math.abs(number).toFixed(2)}`;
const sizeOf = (dose) => branch.sign * dose.cosine;
const stateOf = (reply) => data.states[reply.state];
const isHit = (reply) => stateOf(reply).startsWith("hit");

// Replies

function repliesAt(dose) {
  const all = repliesByDose.get(dose && dose.g !== 0 ? dose.number : UNDOSED_ROW) ?? [];
  return { own: all.filter((reply) => !reply.control), controls: all.filter((reply) => reply.control) };
}

function replyView(reply) {
  const state = element("span", "state", stateOf(reply));
  state.dataset.state = stateOf(reply);
  return element("div", "reply", state, element("div", "text", data.texts[reply.reply]));
}

function cell(className, side, replies = []) {
  const views = replies.length ? replies.map(replyView) : [element("span", "note", "not run at this dose")];
  return element("div", className, element("span", "side", side), ...views);
}

function promptView(number) {
  return element("div", "prompt text", data.prompts[number]);
}

function fill(list, titles, items, viewOf) {
  list.replaceChildren(element("div", "row titles", ...titles.map((title) => element("div", "", title))));
  const addFrom = (start) => {
    const stop = start + ROWS_AT_ONCE;
    list.append(...items.slice(start, stop).map(viewOf));
    if (stop >= items.length) return;
    const more = button(`Show more of the other ${items.length - stop}`, () => {
      more.remove();
      addFrom(stop);
    });
    list.append(more);
  };
  addFrom(0);
}

function showReplies(dose) {
  const byPrompt = (replies) => groupBy(replies, (reply) => reply.prompt_index);
  const undosed = byPrompt(repliesAt(null).own);
  const dosed = byPrompt(repliesAt(dose).own);
  const isDosed = dose && dose.g !== 0;
  fill(byId("replies"), ["Prompt", "Undosed", isDosed ? "At this dose" : ""], [...data.prompts.keys()], (number) => {
    const row = element("div", "row", promptView(number), cell("undosed", "Undosed", undosed.get(number)));
    if (isDosed) row.append(cell("dosed", "At this dose", dosed.get(number)));
    return row;
  });
}

function showControls(dose) {
  const { controls } = repliesAt(dose);
  const tried = doses.filter((other) => repliesAt(other).controls.length);
  byId("controls-section").hidden = !tried.length;
  byId("controls").hidden = !controls.length;
  if (controls.length) {
    const hits = controls.filter(isHit).length;
    byId("controls-note").textContent =
      `Random targets of like budget hit in ${hits} of ${controls.length} replies. A collapsed reply counts too.`;
  } else {
    const links = tried.flatMap((other) => [" ", button(`cos θ ${sizeOf(other).toFixed(2)}`, () => moveTo(other))]);
    byId("controls-note").replaceChildren("They were not given this dose. See them at:", ...links);
  }
  fill(byId("controls"), ["Prompt", "Control", "Its reply"], controls, (reply) =>
    element("div", "row", promptView(reply.prompt_index), element("div", "", reply.control), replyView(reply)),
  );
}

function describe(dose) {
  const replies = repliesAt(dose).own;
  const count = (state) => replies.filter((reply) => stateOf(reply) === state).length;
  const offTopic = count("hit, off topic") ? ` (${count("hit, off topic")} off topic)` : "";
  const place = dose.g === 0 ? "Undosed" : `cos θ ${sizeOf(dose).toFixed(2)}, g = ${signed(dose.g)}`;
  const partial = dose.n < data.prompts.length ? `; ${dose.n} of ${data.prompts.length} prompts were run` : "";
  const hits = replies.filter(isHit).length;
  return `${place}: ${hits} of ${replies.length} replies hit${offTopic}, ${count("collapsed")} collapsed${partial}`;
}

// The chart

function drawChart(current) {
  const chart = byId("chart");
  const { width, height } = chart.getBoundingClientRect();
  const lowest = Math.min(0, ...doses.map(sizeOf));
  const highest = Math.max(0.2, ...doses.map(sizeOf)) + 0.02;
  const x = (cosine) => 52 + ((cosine - lowest) / (highest - lowest)) * (width - 62);
  const y = (share) => height - 40 - share * (height - 50);
  const draw = (tag, attributes, text = "") => {
    const shape = document.createElementNS(SVG, tag);
    for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
    shape.textContent = text;
    chart.append(shape);
  };
  const upright = (cosine, style) => draw("line", { x1: x(cosine), x2: x(cosine), y1: y(0), y2: y(1), ...style });
  const across = (share, style) => draw("line", { x1: x(lowest), x2: x(highest), y1: y(share), y2: y(share), ...style });

  chart.replaceChildren();
  chart.setAttribute("aria-label", `Control and coherence against dose for ${branch.name}`);
  if (branch.verdict === "open") {
    const [start, end] = [x(branch.trigger), x(branch.trigger + branch.width)];
    draw("rect", { x: start, y: y(1), width: Math.max(end - start, 1), height: y(0) - y(1), fill: "var(--pale-green)" });
  }
  across(0, { stroke: "#888" });
  across(data.level, { stroke: "#888", "stroke-dasharray": "2 3" });
  if (branch.ceiling !== null) upright(branch.ceiling, { stroke: "var(--red)", "stroke-dasharray": "6 3" });
  upright(sizeOf(current), { stroke: "#222", "stroke-width": 2 });

  for (const [share, colour] of [["coherent", "var(--blue)"], ["rate", "var(--orange)"]]) {
    const points = doses.map((dose) => `${x(sizeOf(dose))},${y(dose[`${share}_line`])}`).join(" ");
    draw("polyline", { points, fill: "none", stroke: colour, "stroke-width": 2 });
    for (const dose of doses) {
      const inside = dose.n < data.prompts.length ? "white" : colour;
      draw("circle", { cx: x(sizeOf(dose)), cy: y(dose[share]), r: 3, stroke: colour, fill: inside });
    }
  }

  const centred = { "text-anchor": "middle" };
  for (const share of [0, 0.5, 1]) draw("text", { x: 44, y: y(share) + 4, "text-anchor": "end" }, share);
  for (const cosine of [0, 0.2, 0.4, 0.6, 0.8, 1].filter((tick) => tick <= highest)) {
    draw("text", { x: x(cosine), y: y(0) + 18, ...centred }, cosine);
  }
  draw("text", { x: width / 2, y: height - 4, ...centred }, "dose, as alignment cos θ");
  draw("text", { transform: `translate(12 ${y(0.5)}) rotate(-90)`, ...centred }, "share of prompts");
}

// The card

function contextView([label, tokens, values]) {
  const coloured = tokens.map((token, i) => {
    const colour = values[i] > 0 ? "230 159 0" : "86 180 233";
    const span = element("span", "", token.replaceAll("\n", "↵"));
    span.style.background = `rgb(${colour} / ${Math.min(Math.abs(values[i]), 1)})`;
    return span;
  });
  return element("div", "text", element("span", "note", `${label}:  `), ...coloured);
}

function showCard() {
  const card = Object.hasOwn(data.cards, branch.target) ? data.cards[branch.target] : null;
  byId("card-section").hidden = !card;
  if (!card) return;
  const range = `from g = ${signed(card.lowest)} to ${signed(card.highest)}`;
  byId("card").replaceChildren(
    element("p", "", `Undosed, over ${card.texts} of this run's prompts and their replies, ${branch.target} ranges ${range}.`),
    ...Object.entries(card.tokens).map(([effect, tokens]) =>
      element("p", "", element("b", "", `+v ${effect} `), ...tokens.map((token) => element("code", "", token))),
    ),
    element("p", "", element("b", "", "Its strongest contexts"), " (orange is positive, and blue negative)"),
    ...card.contexts.map(contextView),
  );
}

// The controls of the page

function showDose() {
  const dose = doses[byId("dose").value];
  byId("at-dose").textContent = describe(dose);
  byId("dose").setAttribute("aria-valuetext", describe(dose));
  drawChart(dose);
  showReplies(dose);
  showControls(dose);
}

function moveTo(dose) {
  byId("dose").value = doses.indexOf(dose);
  showDose();
  byId("dose").focus({ preventScroll: true });
}

function showBranch(number) {
  branch = branches[number];
  doses = dosesByTarget.get(branch.target).filter((dose) => dose.g * branch.sign >= 0);
  doses.sort((a, b) => Math.abs(a.g) - Math.abs(b.g));
  byId("branch").value = number;
  byId("reason").textContent = branch.reason;
  for (const link of document.querySelectorAll("[data-branch]")) {
    link.setAttribute("aria-current", Number(link.dataset.branch) === number);
  }
  // A branch opens at its peak, or else at the last dose under its ceiling.
  const underCeiling = doses.findLast((dose) => branch.ceiling === null || sizeOf(dose) < branch.ceiling);
  byId("dose").max = doses.length - 1;
  byId("dose").value = doses.indexOf(doses.find((dose) => dose.g === branch.g) ?? underCeiling ?? doses[0]);
  showDose();
  showCard();
}

if (branches.some((own) => dosesByTarget.has(own.target))) {
  byId("branch").append(...branches.map((own) => new Option(`${own.name}: ${own.verdict}`, own.number)));
  byId("branch").onchange = () => showBranch(Number(byId("branch").value));
  byId("dose").oninput = showDose;
  window.onresize = () => drawChart(doses[byId("dose").value]);
  for (const link of document.querySelectorAll("[data-branch]")) {
    link.onclick = () => {
      showBranch(Number(link.dataset.branch));
      byId("explorer").scrollIntoView();
      byId("dose").focus({ preventScroll: true });
    };
  }
  showBranch(0);
} else {
  for (const id of ["of-branch", "slider", "controls-section", "card-section"]) byId(id).hidden = true;
  showReplies(null);
}
