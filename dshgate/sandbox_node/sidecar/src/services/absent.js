// What a plugin gets for a service that has no meaning here, so that the rest of it can run.
import { unsupported } from '../notes.js'
import { readOnlyLoader } from './loader.js'

/** Offering something harms nobody when nobody comes for it; asking for something cannot be answered. */
const OFFER = /^(handle|intercept|on|register.*)$/

/** @type {Record<string, any>} the parts that do have a true answer here */
const ANSWERS = {
  ...Object.fromEntries(Object.entries(readOnlyLoader).map(([name, method]) => [`loader.${name}`, method])),
  'webRuntime.trustedHosts': [],
  'webRuntime.lanAddresses': [],
}

/**
 * @param {string} path
 * @param {string} reason
 * @returns {any}
 */
export const absentService = (path, reason) =>
  new Proxy(() => {}, {
    get: (_, key) =>
      typeof key === 'symbol' || key === 'then'
        ? undefined
        : (ANSWERS[`${path}.${key}`] ?? absentService(`${path}.${key}`, reason)),
    apply() {
      if (OFFER.test(path.slice(path.lastIndexOf('.') + 1))) return () => {}
      throw unsupported(path, reason)
    },
  })
