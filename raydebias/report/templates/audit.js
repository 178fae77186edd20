"use strict";
const $ = id => document.getElementById(id);
const data = JSON.parse($("gallery").textContent);
const STORAGE = `raydebias marks of ${data.key}`;
const COLUMNS = ["label", "bias", "exclude", "confirm"];
// Maps, since a path may be any text. A mark replaces the correction that this audit was run with.
const applied = new Map(data.applied);
let marks = new Map(), values = [], current = null;

function restore() {
  const stored = JSON.parse(localStorage.getItem(STORAGE) ?? "{}");
  marks = new Map(stored.marks);
  values = [...new Set([...(stored.values ?? []), ...data.biasValues])];
  refresh();
}

function store() {
  refresh();
  localStorage.setItem(STORAGE, JSON.stringify({marks: [...marks], values}));
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const imageOf = card => data.images[card.dataset.row];
const changeOf = path => marks.get(path) ?? applied.get(path) ?? {};
const stateOf = image => ({label: image.label, bias: image.bias, ...changeOf(image.path)});
const corrections = () => [...new Map([...applied, ...marks])].filter(([, change]) => Object.values(change).some(Boolean));

function card(row, guess) {
  const image = data.images[row];
  const made = element("button", {type: "button", className: "card", title: image.path, onclick: () => open(made)},
    element("img", {src: image.src, alt: image.path, loading: "lazy"}), element("span"), element("span"));
  Object.assign(made.dataset, {row, note: guess === undefined ? "" : `like ${data.classes[guess]}`});
  return made;
}

const cards = (rows, otherwise) =>
  rows.length ? rows.map(row => card(...[row].flat())) : [element("p", {className: "note"}, otherwise)];

function showSheets() {
  const sheets = data.probes[$("probe").value].classes.map((sides, label) => ({...sides, label}));
  const chosen = sheets.filter(sheet => ["", String(sheet.label)].includes($("class").value));
  $("sheets").replaceChildren(...chosen.flatMap(sheet => [
    element("h3", {}, data.classes[sheet.label]),
    element("div", {className: "sides"},
      element("div", {}, element("p", {className: "note"}, "Follow it"), ...cards(sheet.follow, "None.")),
      element("div", {}, element("p", {className: "note"}, `Contradict it: ${sheet.count}`), ...cards(sheet.conflicts, "None."))),
  ]));
  refresh();
}

function refresh() {
  for (const card of document.querySelectorAll(".card")) {
    const image = imageOf(card), state = stateOf(image);
    card.classList.toggle("marked", Object.values(changeOf(image.path)).some(Boolean));
    card.classList.toggle("excluded", state.exclude === "yes");
    card.children[1].textContent = state.confirm === "yes" ? `✓ ${state.label}` : state.label;
    card.children[2].textContent = state.exclude === "yes" ? "excluded" : [state.bias, card.dataset.note].filter(Boolean).join(", ");
  }
  if (data.editable) {
    const keys = values.slice(0, 9).map((value, at) => `${at + 1} = ${value}`).join(", ");
    $("tally").textContent = `Marked: ${corrections().length}.` + (keys && ` Bias values: ${keys}.`);
  }
  if (current) showCurrent();
}

function showCurrent() {
  const image = imageOf(current), state = stateOf(image), hadFocus = $("values").contains(document.activeElement);
  Object.assign($("large"), {src: image.src, alt: image.path});
  $("about").textContent = [image.path, image.split, current.dataset.note].filter(Boolean).join(" · ");
  $("label").value = state.label;
  $("bias").value = state.bias;
  $("exclude").checked = state.exclude === "yes";
  $("confirm").ariaPressed = state.confirm === "yes";
  $("values").replaceChildren(...values.slice(0, 30).map((value, at) => element("button",
    {type: "button", ariaPressed: value === state.bias, onclick: () => markBias(current, value)},
    at < 9 ? `${at + 1}: ${value}` : value)));
  if (hadFocus) $("next").focus();
}

function open(card, field = "next") {
  current = card;
  showCurrent();
  if (!$("viewer").open) $("viewer").showModal();
  $(field).focus();
}

function move(card, step) {
  const all = [...document.querySelectorAll(".card")], next = all[all.indexOf(card) + step] ?? card;
  if ($("viewer").open) open(next); else next.focus();
}

function mark(card, change) {
  const image = imageOf(card), merged = {...changeOf(image.path), ...change};
  if (merged.label === image.label && !applied.get(image.path)?.label) delete merged.label;
  marks.set(image.path, merged);
  store();
}

function setBias(card, typed) {
  // raydebias refuses values that differ only by case.
  const text = typed.trim(), bias = values.find(value => value.toLowerCase() === text.toLowerCase()) ?? text;
  if (bias && !values.includes(bias)) values.push(bias);
  mark(card, {bias});
}

function markBias(card, typed) {
  setBias(card, typed);
  move(card, 1);
}

function toggle(card, column) {
  mark(card, {[column]: changeOf(imageOf(card).path)[column] === "yes" ? "" : "yes"});
}

function undo(card) {
  marks.delete(imageOf(card).path);
  store();
}

function save() {
  // A spreadsheet would run such text as a formula. raydebias takes the apostrophe off again.
  const cell = (text = "") => {
    const guarded = text.replace(/^[=+\-@\t\r']/, "'$&");
    return /[",\n\r]/.test(guarded) ? `"${guarded.replaceAll('"', '""')}"` : guarded;
  };
  const lines = corrections().map(([path, change]) => [path, ...COLUMNS.map(column => change[column])].map(cell).join(","));
  // Python spells each byte of a file's name that is not UTF-8 as a lone surrogate. It is saved as that byte.
  const pieces = [`path,${COLUMNS}`, ...lines, ""].join("\n").split(/([\udc80-\udcff])/u);
  const parts = pieces.map((piece, at) => at % 2 ? Uint8Array.of(piece.charCodeAt(0) - 0xdc00) : piece);
  const file = new Blob(parts, {type: "text/csv"});
  element("a", {href: URL.createObjectURL(file), download: "corrections.csv"}).click();
}

document.addEventListener("keydown", event => {
  const card = $("viewer").open ? current : event.target.closest(".card");
  if (!card || event.ctrlKey || event.metaKey || event.altKey) return;
  const typing = [$("bias"), $("label")].includes(event.target);
  const actions = typing ? {Enter: () => event.target === $("bias") ? markBias(card, $("bias").value) : $("next").focus()} : {
    ArrowLeft: () => move(card, -1),
    ArrowRight: () => move(card, 1),
    ...data.editable && {
      ...Object.fromEntries(values.slice(0, 9).map((value, at) => [at + 1, () => markBias(card, value)])),
      b: () => open(card, "bias"),
      l: () => open(card, "label"),
      c: () => toggle(card, "confirm"),
      x: () => toggle(card, "exclude"),
      u: () => undo(card),
    },
  };
  if (actions[event.key]) {
    event.preventDefault();
    actions[event.key]();
  }
});

const options = (names, value) => names.map((name, at) => new Option(name, value(name, at)));
$("to-mark").append(...cards(data.toMark, "None."));
for (const [split, rows] of Object.entries(data.suspects)) {
  if (rows.length) $("suspects").append(element("h3", {}, split), ...cards(rows));
}
if (!$("suspects").children.length) $("suspects").append(...cards([], "None."));
$("probe").append(...options(data.probes.map(probe => probe.name), (_, at) => at));
$("class").append(new Option("All", ""), ...options(data.classes, (_, at) => at));
$("label").append(...options(data.classes, name => name));
$("probe").onchange = $("class").onchange = showSheets;
$("label").onchange = () => mark(current, {label: $("label").value});
$("bias").onchange = () => $("bias").value !== stateOf(imageOf(current)).bias && setBias(current, $("bias").value);
$("exclude").onchange = () => mark(current, {exclude: $("exclude").checked ? "yes" : ""});
$("confirm").onclick = () => toggle(current, "confirm");
$("undo").onclick = () => undo(current);
$("previous").onclick = () => move(current, -1);
$("next").onclick = () => move(current, 1);
$("close").onclick = () => $("viewer").close();
$("viewer").onclose = () => current.focus();
$("controls").hidden = !data.editable;
if (data.editable) {
  $("save").onclick = save;
  $("clear").onclick = () => {
    if (!confirm("Clear the marks made on this page?")) return;
    localStorage.removeItem(STORAGE);
    restore();
  };
}
addEventListener("storage", restore);
showSheets();
restore();
