// The Markdown that models write, as elements. No text is ever parsed as HTML, and an image is only
// a link, so an answer can neither run code nor make the browser fetch anything.

const MAX_DEPTH = 8;
const FENCE = /^(\s*)(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)/;
const UNDERLINE = /^ {0,3}(?:(={3,})|-{3,})\s*$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,}\s*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
// Spans are bounded, so that a mark that is never closed costs little.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,500}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<address>https?:\/\/[^\s<>]{0,2000}[^\s<>.,;:!?)\]'"*])/,
    /(?<![\p{L}\p{N}])(?<twice>\*\*|__)(?<strong>\S.{0,1000}?)(?<=\S)\k<twice>(?![*_])/u,
    /(?<![\p{L}\p{N}*_])(?<once>[*_])(?<em>[^\s*_].{0,1000}?)(?<=[^\s*_])\k<once>(?![\p{L}\p{N}*_])/u,
    /~~(?<del>\S.{0,1000}?)~~/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gsu",
);
const RIGHT_TO_LEFT = /[\p{sc=Hebrew}\p{sc=Arabic}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}]/u;

// By most of the words. The browser's `auto` goes by the first, which may be a Latin name.
export function direction(text) {
  const words = text.slice(0, 2000).match(/[\p{L}\p{M}]+/gu) ?? [];
  const share = words.filter((word) => RIGHT_TO_LEFT.test(word)).length / words.length;
  return share > 0.5 ? "rtl" : share < 0.5 ? "ltr" : "auto";
}

export function element(tag, properties, children = []) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

// Blocks that have not changed stay, and so does a selection in them.
export function renderMarkdown(parent, text) {
  const [old, fresh] = [[...parent.children], blocks(text.split(/\r?\n/), 0)];
  fresh.forEach((block, at) => {
    if (!old[at]) parent.append(block);
    else if (!old[at].isEqualNode(block)) old[at].replaceWith(block);
  });
  for (const stale of old.slice(fresh.length)) stale.remove();
}

function blocks(lines, depth) {
  const made = [];
  let at = 0;
  // The lines from here up to the first that does not belong.
  const take = (belongs) => {
    const start = at;
    do at++;
    while (at < lines.length && belongs(lines[at]));
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  const isProse = (line) =>
    line.trim() &&
    ![FENCE, HEADING, UNDERLINE, RULE, QUOTE, ITEM].some((start) => start.test(line)) &&
    !startsTable();

  while (at < lines.length) {
    const line = lines[at];
    let found;
    if (!line.trim()) {
      at++;
    } else if ((found = FENCE.exec(line))) {
      // While the answer streams, the closing fence may not have come.
      const closing = new RegExp(`^\\s*${found[2]}+\\s*$`);
      made.push(code(take((next) => !closing.test(next)).slice(1), found[1].length));
      at++;
    } else if (/^( {4}|\t)/.test(line)) {
      made.push(
        code(
          take((next) => /^( {4}|\t)/.test(next)),
          4,
        ),
      );
    } else if ((found = HEADING.exec(line))) {
      made.push(prose(`h${Math.min(found[1].length + 2, 6)}`, found[2])); // The page has h1 and h2.
      at++;
    } else if (RULE.test(line)) {
      made.push(element("hr"));
      at++;
    } else if (depth < MAX_DEPTH && QUOTE.test(line)) {
      const quoted = take((next) => QUOTE.test(next)).map((each) => each.replace(QUOTE, ""));
      made.push(
        element("blockquote", { dir: direction(quoted.join(" ")) }, blocks(quoted, depth + 1)),
      );
    } else if (depth < MAX_DEPTH && (found = ITEM.exec(line))) {
      const [marker, indent, number] = found;
      const belongs = (next) => !next.trim() || next.search(/\S/) > indent.length + 1;
      const item = take(belongs).map((each, row) =>
        row ? dedent(each, marker.length) : each.slice(marker.length),
      );
      const tag = number ? "ol" : "ul";
      if (made.at(-1)?.localName !== tag) {
        made.push(
          element(tag, { dir: direction(item.join(" ")), ...(number && { start: number }) }),
        );
      }
      made.at(-1).append(element("li", {}, blocks(item, depth + 1)));
    } else if (startsTable()) {
      made.push(table(take((next) => next.includes("|"))));
    } else {
      const text = take(isProse).join("\n").trim();
      if ((found = UNDERLINE.exec(lines[at] ?? ""))) at++;
      made.push(prose(found ? `h${found[1] ? 3 : 4}` : "p", text));
    }
  }
  return made;
}

function dedent(line, width) {
  return line.replace(new RegExp(`^(\\t| {0,${width}})`), (space) => (width ? "" : space));
}

function code(lines, indent) {
  const text = lines.map((line) => dedent(line, indent)).join("\n");
  return element("pre", { dir: "ltr" }, [element("code", {}, [text])]);
}

function table([head, , ...body]) {
  const row = (tag, line) => {
    const cells = line
      .trim()
      .replace(/^\||(?<!\\)\|$/g, "")
      .split(/(?<!\\)\|/);
    return element(
      "tr",
      {},
      cells.map((cell) => prose(tag, cell.trim())),
    );
  };
  return element("table", { dir: direction(head) }, [
    row("th", head),
    ...body.map((line) => row("td", line)),
  ]);
}

function prose(tag, text) {
  return element(tag, { dir: direction(text) }, spans(text, 0));
}

function spans(text, depth) {
  const made = [];
  let end = 0;
  for (const found of depth < MAX_DEPTH ? text.matchAll(INLINE) : []) {
    made.push(text.slice(end, found.index), span(found, depth + 1));
    end = found.index + found[0].length;
  }
  return [...made, text.slice(end)];
}

function span({ 0: written, groups }, depth) {
  if (groups.escaped) return groups.escaped;
  if (groups.code) return element("code", { dir: "ltr" }, [groups.code]);
  const tag = ["strong", "em", "del"].find((name) => groups[name]);
  if (tag) return element(tag, {}, spans(groups[tag], depth));
  const href = groups.address ?? groups.target;
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return written;
  const label = groups.label ? spans(groups.label, depth) : [href];
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}
