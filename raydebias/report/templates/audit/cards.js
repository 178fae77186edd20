// The pictures, and the list of corrections.
const CHANGES_SHOWN = 300;

function $(id) {
  return document.getElementById(id);
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// After the first click of a double-click, another picture's button may be under the pointer.
function once(action) {
  return event => event.detail < 2 && action();
}

function button(text, action, properties = {}) {
  return element("button", {type: "button", onclick: once(action), ...properties}, text);
}

function note(text) {
  return element("p", {className: "note"}, text);
}

function shownOf(shown, count) {
  return count ? `${shown.length} of ${count.toLocaleString("en")} shown` : "none";
}

function allCards() {
  return [...document.querySelectorAll(".card")];
}

function imageOf(card) {
  return data.images[card.dataset.row];
}

function card(row, guess) {
  const image = data.images[row];
  const picture = element("img", {src: image.src, alt: image.path, loading: "lazy"});
  const made = button(picture, () => openByClick(made), {className: "card", title: image.path});
  made.append(element("span"), element("span"));
  made.dataset.row = row;
  made.dataset.note = guess === undefined ? "" : `looks like ${data.classes[guess]}`;
  return made;
}

function suspectCard(row, guess) {
  const {path, label} = data.images[row];
  const likely = data.classes[guess];
  const made = element("div", {className: "suspect"}, card(row, guess));
  if (data.editable) {
    made.append(
      button(`Change to ${likely}`, () => mark(path, {label: likely, confirm: ""})),
      button(`${label} is right`, () => mark(path, {label, confirm: "yes"})),
    );
  }
  return made;
}

function showSuspects() {
  for (const {split, count, shown} of data.suspects) {
    $("suspects").append(element("h3", {}, `${split}: ${shownOf(shown, count)}`));
    $("suspects").append(...shown.map(pair => suspectCard(...pair)));
  }
  if (!data.suspects.length) $("suspects").append(note("None."));
}

function sheet({follow, followCount, conflicts, conflictCount}) {
  const left = element("div", {}, note(`Follow it: ${shownOf(follow, followCount)}`));
  const right = element("div", {}, note(`Contradict it: ${shownOf(conflicts, conflictCount)}`));
  left.append(...follow.map(row => card(row)));
  right.append(...conflicts.map(pair => card(...pair)));
  return element("div", {className: "sides"}, left, right);
}

function showSheets() {
  $("sheets").replaceChildren();
  for (const [label, sides] of data.probes[$("probe").value].classes.entries()) {
    if (["", String(label)].includes($("class").value)) {
      $("sheets").append(element("h3", {}, data.classes[label]), sheet(sides));
    }
  }
  refresh();
}

function refreshCard(card) {
  const {path} = imageOf(card);
  const state = stateOf(path);
  const excluded = state.exclude === "yes";
  const [, first, second] = card.children;
  card.classList.toggle("marked", !isEmpty(changeOf(path)));
  card.classList.toggle("excluded", excluded);
  first.textContent = state.confirm === "yes" ? `✓ ${state.label}` : state.label;
  second.textContent = excluded ? "excluded" : [state.bias, card.dataset.note].filter(Boolean).join(", ");
}

function describeChange(path, change) {
  const own = ownState(path).label;
  const parts = [];
  if (change.label && change.label !== own) parts.push(own ? `label ${own} → ${change.label}` : `label ${change.label}`);
  if (change.confirm === "yes") parts.push("label confirmed");
  if (change.bias) parts.push(`bias value ${change.bias}`);
  if (change.exclude === "yes") parts.push("excluded");
  return parts.join(", ");
}

function showChanges() {
  // A list that the audit wrote repeats every label, which changes nothing.
  const changes = corrections().filter(entry => describeChange(...entry)).reverse();
  const shown = changes.slice(0, CHANGES_SHOWN);
  $("changes-part").hidden = !changes.length;
  $("changes-count").textContent = `${shownOf(shown, changes.length)}, the latest first. Save to keep what you change here.`;
  $("changes").replaceChildren();
  for (const [path, change] of shown) {
    const cells = [path, describeChange(path, change), button("Take back", () => replaceChange(path, {}))];
    $("changes").append(element("tr", {}, ...cells.map(each => element("td", {className: "text"}, each))));
  }
  showTally(changes.length);
}

function showTally(count) {
  const keys = biasValues.slice(0, 9).map((value, at) => `${at + 1} = ${value}`);
  const sentences = [`Marked: ${count}.`];
  if (keys.length) sentences.push(`Bias values: ${keys.join(", ")}.`);
  if (heldBack.size) sentences.push(`Not saved, since their images may have moved: ${heldBack.size} earlier marks.`);
  $("tally").textContent = sentences.join(" ");
}

function refresh() {
  allCards().forEach(refreshCard);
  if (data.editable) showChanges();
  if (data.editable) showSaved();
  if (data.toLabel) showLabels();
  if ($("viewer").open) showCurrent();
}
