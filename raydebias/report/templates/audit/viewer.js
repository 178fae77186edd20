// One enlarged picture, and the keys.
const VALUE_BUTTONS = 30;
let current = null;
let justOpened = false;

function currentPath() {
  return imageOf(current).path;
}

function valueButton(value, at) {
  const text = at < 9 ? `${at + 1}: ${value}` : value;
  const [column, choose] = imageOf(current).isNew ? ["label", markClass] : ["bias", markBias];
  return button(text, () => choose(current, value), {ariaPressed: value === stateOf(currentPath())[column]});
}

function showCurrent() {
  const image = imageOf(current);
  const state = stateOf(image.path);
  const buttonHadFocus = $("values").contains(document.activeElement);
  Object.assign($("large"), {src: image.src, alt: image.path});
  $("about").textContent = [image.path, image.split, current.dataset.note].filter(Boolean).join(" · ");
  $("label").value = state.label;
  $("bias").value = state.bias;
  $("exclude").checked = state.exclude === "yes";
  $("confirm").ariaPressed = state.confirm === "yes";
  $("bias").closest("p").hidden = $("confirm").hidden = Boolean(image.isNew);
  $("values").replaceChildren(...(image.isNew ? data.classes : biasValues).slice(0, VALUE_BUTTONS).map(valueButton));
  if (buttonHadFocus) $("next").focus();
}

function show(card, field = "next") {
  current = card;
  showCurrent();
  if (!$("viewer").open) $("viewer").showModal();
  $(field).focus();
}

// The browser would focus the picture that opened the viewer. Its `close` event comes too late for a quick key.
function closeViewer() {
  keepTyped();
  $("viewer").close();
  current.focus();
}

function openByClick(card) {
  justOpened = true;
  show(card);
}

// The second click of a double-click would land on whatever the viewer has put under the pointer.
function ignoreSecondClick(event) {
  if (event.detail < 2) justOpened = false;
  if (!justOpened) return;
  event.preventDefault();
  event.stopPropagation();
}

function goTo(card) {
  if ($("viewer").open) {
    show(card);
  } else {
    card.focus();
  }
}

function visibleCards() {
  return allCards().filter(card => !card.closest("details:not([open])"));
}

function move(card, step) {
  const all = visibleCards();
  goTo(all[all.indexOf(card) + step] ?? card);
}

function markBias(card, typed) {
  setBias(imageOf(card).path, typed);
  move(card, 1);
}

// Goes to the picture that changed back, so that the user sees what was undone.
function undo(card) {
  const path = undoLast();
  const all = visibleCards();
  const distance = other => Math.abs(all.indexOf(other) - all.indexOf(card));
  const [nearest] = all.filter(other => imageOf(other).path === path).sort((a, b) => distance(a) - distance(b));
  if (nearest) goTo(nearest);
}

function keepTyped() {
  if ($("bias").value !== (stateOf(currentPath()).bias ?? "")) setBias(currentPath(), $("bias").value);
}

function markCurrent(cells) {
  keepTyped();
  mark(currentPath(), cells);
}

function moveByButton(step) {
  keepTyped();
  move(current, step);
}

function keyActions(card, target) {
  if (target === $("bias")) return {Enter: () => markBias(card, $("bias").value)};
  const moves = {ArrowLeft: () => move(card, -1), ArrowRight: () => move(card, 1)};
  // In the list of labels, a letter chooses a label.
  if (target === $("label")) return {...moves, Enter: () => $("next").focus()};
  if (!data.editable) return moves;
  const {path, isNew} = imageOf(card);
  const actions = {
    ...moves,
    b: () => show(card, "bias"),
    l: () => show(card, "label"),
    c: () => mark(path, toggled(path, "confirm")),
    x: () => mark(path, toggled(path, "exclude")),
    u: () => undo(card),
  };
  const [values, choose] = isNew ? [data.classes, markClass] : [biasValues, markBias];
  for (const [at, value] of values.slice(0, 9).entries()) actions[at + 1] = () => choose(card, value);
  return actions;
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const card = $("viewer").open ? current : event.target.closest(".card");
  let action = card && keyActions(card, event.target)[event.key];
  if (!card && event.key === "u" && event.target.matches("body, button")) action = undoLast;
  if (action) {
    event.preventDefault();
    action();
  }
}
