// A plugin written for another dsh release may import a name that this one lacks. That fails the
// whole module in Node; here it fails only the code that uses the name.
import { note } from '../notes.js'

const NAMED_IMPORTS = /\bimport\s*(?:[\w$]+\s*,\s*)?\{([^{}]*)\}\s*from\s*["']([^"']+)["']/g

/**
 * The names that `source` imports from `specifier` in vain.
 * @param {string} source
 * @param {string} specifier
 * @param {object} exports
 */
export function absentExports(source, specifier, exports) {
  return [...source.matchAll(NAMED_IMPORTS)]
    .filter(match => match[2] === specifier)
    .flatMap(match => match[1].replace(/\/\*.*?\*\/|\/\/[^\n]*/gs, '').split(','))
    .flatMap(clause => clause.trim().match(/^(?!type\s|default\b)[\w$]+/) ?? [])
    .filter(name => !(name in exports))
}

/**
 * @param {string} specifier
 * @param {string} name
 * @param {boolean} carried whether dshgate has the package at all
 */
export function standIn(specifier, name, carried) {
  const problem = carried
    ? `${specifier} ${DSH_VERSION} has no export "${name}"; the plugin was written for another dsh release`
    : `dshgate does not carry ${specifier}, whose "${name}" the plugin imports; the package can go in \`with\``
  note(`${problem}. Whatever uses that export fails.`)
  const fail = () => {
    throw new Error(problem)
  }
  return new Proxy(function () {}, { apply: fail, construct: fail, get: fail })
}
